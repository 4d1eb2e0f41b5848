configs:
- config_name: default
  data_files:
  - split: train
    path: corpus/*-train.parquet
  - split: eval
    path: corpus/*-eval.parquet
