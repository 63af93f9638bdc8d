site_name: gpsig
site_description: Gaussian processes on paths, for GPyTorch and BoTorch
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            heading_level: 3
            filters: ["!^_", "!^(forward|extra_repr)$"]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
validation:
  omitted_files: warn
  anchors: warn
nav:
  - Start:
      - Install, and which class to choose: index.md
      - The ideas: ideas.md
  - Tasks:
      - Predict an outcome from records: predict.md
      - Classify series: classify.md
      - Watch a running batch: running.md
      - Run a campaign: optimisation.md
      - Use the kernel in your own model: hosts.md
      - Train on a GPU or on several machines: gpu.md
  - Reference:
      - Input data: paths.md
      - Models and estimators: models.md
      - The default kernel: views.md
      - Related paths and calibration: related-paths.md
      - The optimiser: optimiser.md
      - Kernels: kernels.md
      - Rough processes: rough-processes.md
      - Limits and errors: limits.md
      - Saved files: files.md
      - Coming from other libraries: other-libraries.md
      - API: api.md
  - Background:
      - Benchmarks: benchmarks.md
      - The mathematics: mathematics.md
      - Architecture: architecture.md
