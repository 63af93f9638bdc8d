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
      - Install: index.md
      - The ideas: ideas.md
      - A first GP: first-gp.md
  - Guides:
      - Preparing paths: paths.md
      - The default kernel: views.md
      - Choosing kernels: kernels.md
      - Levels, features and losses: family.md
      - Kernel gallery: gallery.md
      - Classifier and regressor: estimators.md
      - Exact and variational models: models.md
      - GPyTorch, BoTorch, Ax and Torch: hosts.md
      - Covariates: covariates.md
      - Gaps, faults and causes: records.md
      - A path that is still running: running.md
      - Groups, windows and calibration: related-paths.md
      - GPUs: gpu.md
      - Several machines: distributed.md
      - Optimisation: optimisation.md
      - Rough processes: rough-processes.md
      - Coming from other libraries: other-libraries.md
  - Reference:
      - The mathematics: mathematics.md
      - Performance: performance.md
      - Limits and errors: limits.md
      - Saved files: files.md
      - API: api.md
      - Architecture: architecture.md
