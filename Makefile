PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH)

.PHONY: install demo test bench lint release

install: .venv/installed

demo: install
	.venv/bin/snakemake --cores all --configfile studies/demo.yaml

test: install
	.venv/bin/pytest -n 2 --dist loadfile

bench: install
	.venv/bin/python -m benchmarks.steps $(ARGS)

lint: install
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/snakefmt --check Snakefile workflow/rules
	.venv/bin/snakemake --lint

# After any change to the library: see docs/architecture.md.
release: install
	PYTHONPATH=tests .venv/bin/python -m release

.venv/installed: pyproject.toml $(wildcard envs/requirements*.txt)
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	.venv/bin/pip install --editable . $(addprefix -r ,$(wildcard envs/requirements*.txt))
	touch $@

envs/weatherproof.yaml: envs/requirements.txt
	printf '%s\n' '# Made by `make $@`. Edit requirements.txt instead.' \
	    'channels: [conda-forge]' 'dependencies:' '  - python=3.11' '  - pip' '  - pip:' > $@
	sed -n 's/^[a-z]/      - &/p' $< >> $@
