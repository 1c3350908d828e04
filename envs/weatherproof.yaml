# Made by `make envs/weatherproof.yaml`. Edit requirements.txt instead.
channels: [conda-forge]
dependencies:
  - python=3.11
  - pip
  - pip:
      - filelock==4.7.0
      - huggingface-hub==2.9.0
      - imagecorruptions-imaug==1.1.5
      - jinja2==3.1.6
      - matplotlib==3.11.2
      - numpy==2.4.6
      - pandas==3.1.2
      - pillow==13.0.0
      - pillow-heif==1.9.0
      - platformdirs==4.16.0
      - psutil==7.2.2
      - pydantic==2.14.4
      - pyyaml==6.0.5
      - requests==2.34.2
      - safetensors==0.8.0
      - scipy==1.17.1
      - timm==1.0.32
      - torch==2.14.1
      - torchvision==0.29.1
      - tqdm==4.70.2
      - urllib3==2.8.1
