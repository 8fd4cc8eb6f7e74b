# Serves a bundle. Needs KubeRay 1.6 or later, and MULTICRIT_API_KEY in the secret `multicrit`.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: multicrit
spec:
  serveConfigV2: |
    logging_config: {enable_access_log: false}
    applications:
      - name: multicrit
        import_path: deployments.serve.graph:build
        args: {bundle: s3://BUCKET/bundle, replica_cpus: 1}
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: head
              image: REGISTRY/multicrit:0.5.0
              envFrom: [{secretRef: {name: multicrit}}]
              env: &env  # `TUNED_SERVE_ENV` in deployments/serve/launch.py explains these, and a test keeps the two alike
                - {name: RAY_SERVE_THROUGHPUT_OPTIMIZED, value: "1"}
                - {name: RAY_SERVE_ENABLE_HA_PROXY, value: "1"}
                - {name: RAY_worker_niceness, value: "0"}
                - {name: RAY_SERVE_HAPROXY_LOG_TARGET, value: "stderr local0 err #"}
                - {name: RAY_SERVE_HAPROXY_METRICS_ENABLED, value: "0"}
                - {name: RAY_SERVE_HAPROXY_RETRY_ON, value: conn-failure empty-response}
                - {name: RAY_SERVE_HAPROXY_RETRIES, value: "10"}
                - {name: RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH, value: "2147483647"}
                - {name: RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S, value: "30"}
                - {name: RAY_SERVE_REPLICA_AUTOSCALING_METRIC_PUSH_INTERVAL_S, value: "2"}
                - {name: RAY_SERVE_CONTROL_LOOP_INTERVAL_S, value: "0.2"}
                - {name: OMP_NUM_THREADS, value: "1"}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources:
                limits: {cpu: "4", memory: 8Gi}
    workerGroupSpecs:
      - groupName: cpu
        minReplicas: 0
        maxReplicas: 7
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: REGISTRY/multicrit:0.5.0
                envFrom: [{secretRef: {name: multicrit}}]
                env: *env
                resources:
                  limits: {cpu: "4", memory: 8Gi}
