"""The settings of a study: their types, their defaults and the messages for mistakes."""
