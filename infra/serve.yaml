# serve run infra/serve.yaml
# Listens on all interfaces, without TLS. Except for the page and health checks, routes need a key (`hfr keys add`).
http_options: {host: 0.0.0.0, port: 8000}
logging_config: {enable_access_log: false}  # a URL path may contain a subject id
applications:
  - name: hfr
    import_path: serve.deployment:application
    route_prefix: /
    deployments:
      - {name: Search, num_replicas: 2}
