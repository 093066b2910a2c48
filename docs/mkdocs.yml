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
  - How to:
      - docs/how-to/tables.md
      - docs/how-to/networks.md
      - docs/how-to/probe.md
      - docs/how-to/logistic.md
      - docs/how-to/predict.md
      - docs/how-to/commands.md
      - docs/how-to/python.md
      - docs/how-to/sweeps.md
      - docs/how-to/cluster.md
      - docs/how-to/for-a-paper.md
      - docs/how-to/tensorboard.md
      - docs/how-to/trained-features.md
      - docs/how-to/learning-curves.md
      - docs/how-to/averaging.md
      - docs/how-to/own-study.md
      - docs/how-to/own-loop.md
  - Findings:
      - docs/findings/noise-or-dropout.md
      - docs/findings/probes.md
      - docs/findings/public-tables.md
      - docs/findings/paper.md
      - docs/findings/calibration.md
  - Reference:
      - docs/reference/keys.md
      - docs/reference/python.md
      - docs/reference/outputs.md
      - docs/reference/table-files.md
      - docs/reference/metrics.md
      - docs/reference/evaluation.md
      - docs/reference/theory.md
      - docs/performance.md
      - docs/architecture.md
      - CHANGELOG.md
