# scripts/site builds the site from this file.
site_name: torch_noiseinj
docs_dir: pages
use_directory_urls: false  # so that the site also works from a disk
theme: {name: readthedocs, highlightjs: false}
validation: {omitted_files: warn, anchors: warn, unrecognized_links: warn}
nav:
  - Home: README.md
  - docs/tutorial.md
  - docs/glossary.md
  - Study the theory:
      - docs/how-to/study.md
      - docs/how-to/own-loop.md
      - docs/findings/noise-or-dropout.md
      - docs/findings/paper.md
      - docs/reference/theory.md
  - Get a verdict on your data:
      - docs/how-to/tables.md
      - docs/how-to/predict.md
      - docs/findings/real-data.md
      - docs/reference/data-files.md
      - docs/reference/evaluation.md
  - Test your network:
      - docs/how-to/networks.md
      - docs/how-to/probe.md
      - docs/findings/networks.md
  - Run and publish:
      - docs/how-to/commands.md
      - docs/how-to/cluster.md
      - docs/how-to/python.md
      - docs/how-to/for-a-paper.md
  - Reference:
      - docs/reference/keys.md
      - docs/reference/python.md
      - docs/reference/outputs.md
      - docs/performance.md
      - docs/architecture.md
      - CHANGELOG.md
