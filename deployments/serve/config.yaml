# For `serve deploy` on a running cluster whose nodes have MULTICRIT_API_KEY in their environment.
http_options: {host: 0.0.0.0, port: 8000}
logging_config: {enable_access_log: false}  # a URL may contain a user id
applications:
  - name: multicrit
    import_path: deployments.serve.graph:build
    args: {bundle: s3://BUCKET/bundle}
