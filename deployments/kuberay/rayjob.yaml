# Trains on a cluster that exists for this job alone. Needs KubeRay 1.6 or later, and on the GPU nodes
# NVIDIA's device plugin and driver 580 or later.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: multicrit-train
spec:
  entrypoint: python -m deployments.cli train s3://BUCKET/reviews/ --out s3://BUCKET/bundle --workers 2 --gpu
  shutdownAfterJobFinishes: true
  # KubeRay retries whatever the exit status, so it would train again after status 2 (bad input) and
  # status 3 (saved, but held). The command itself restarts lost workers.
  backoffLimit: 0
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions: {idleTimeoutSeconds: 300}
    headGroupSpec:
      rayStartParams: {}
      template:
        metadata:
          annotations:  # the driver runs here, so node autoscalers must not evict this pod
            cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
            karpenter.sh/do-not-disrupt: "true"
        spec:
          containers:
            - name: head
              image: REGISTRY/multicrit:0.5.0
              envFrom: [{secretRef: {name: multicrit}}]
              resources:
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            containers:
              - name: worker
                image: REGISTRY/multicrit:0.5.0
                envFrom: [{secretRef: {name: multicrit}}]
                resources:
                  limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
