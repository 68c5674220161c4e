# Has the Prometheus Operator scrape the pods of kubernetes.yaml.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: saltern
  labels: {app.kubernetes.io/name: saltern}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: saltern}
  podMetricsEndpoints:
    - port: http
      path: /metrics
      interval: 15s
      authorization:
        credentials: {name: saltern, key: api-key} # admin-key also shows each tenant's series
