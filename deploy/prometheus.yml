# A router counts the same requests as its engines, so the two are separate jobs.
global:
  scrape_interval: 15s

scrape_configs:
  - job_name: saltern
    metrics_path: /metrics
    static_configs:
      - targets: ["127.0.0.1:8000"]
    # A file beside this one. Leave the line out for a server without keys.
    authorization: {credentials_file: saltern.key}

  - job_name: saltern-router
    metrics_path: /metrics
    static_configs:
      - targets: [] # HOST:PORT of each `saltern route`
    authorization: {credentials_file: saltern.key}
