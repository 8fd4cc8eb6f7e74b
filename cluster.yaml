# An autoscaling cluster on AWS, for `ray up cluster.yaml`. docs/clusters.md says what to fill in.
cluster_name: multicrit
max_workers: 12
idle_timeout_minutes: 5
auth_mode: token

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false
  # Ray's own security group admits SSH and the cluster's nodes, and nothing else.

auth:
  ssh_user: ubuntu

docker:
  image: REGISTRY/multicrit:0.5.0  # built from deployments/Dockerfile
  container_name: multicrit
  run_options: ["--ulimit", "nofile=65536:65536"]

# On each machine, before the image is pulled. This logs in to ECR with the machine's role.
initialization_commands:
  - aws ecr get-login-password --region us-west-2 | docker login --username AWS --password-stdin REGISTRY

head_node_type: head
available_node_types:
  # Never spot: the cluster and every job's driver live here.
  head:
    resources: {}
    node_config:
      InstanceType: m6i.2xlarge
      # EC2 looks up AWS's newest Deep Learning Base image, which has Docker and NVIDIA's driver. Ray's
      # default is made for CUDA 11.2, and torch needs CUDA 13: driver 580 or later.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      IamInstanceProfile: {Name: multicrit-head}
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3}}

  # Spot is safe for workers: training goes on from its last checkpoint in the bucket.
  cpu:
    min_workers: 0
    max_workers: 4
    resources: {}
    node_config:
      InstanceType: m6i.4xlarge
      ImageId: *image
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: multicrit-worker}
      BlockDeviceMappings: *disk

  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8, GPU: 1}
    # Ray chooses NVIDIA's runtime, but asks it for no GPU.
    docker:
      worker_run_options: ["--gpus=all", "--env=NVIDIA_VISIBLE_DEVICES=all"]
    node_config:
      InstanceType: g5.2xlarge
      ImageId: *image
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: multicrit-worker}
      BlockDeviceMappings: *disk

# The image holds everything.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

# The dashboard listens on loopback; `ray dashboard cluster.yaml` reaches it through SSH.
head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
