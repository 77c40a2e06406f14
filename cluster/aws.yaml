# An on-demand head with spot GPU workers. Set the image, the two ImageIds and the instance
# profiles, whose roles give the nodes their access to the bucket, then: ray up cluster/aws.yaml
cluster_name: gestures
max_workers: 8
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2

auth:
  ssh_user: ubuntu

docker:
  image: gestures:0.1.0
  container_name: gestures
  # No GPU is up when a job starts, so the job must request GPUs explicitly.
  run_options: [--ulimit nofile=65536:65536, -e GESTURES_DEVICE=gpu]
  worker_run_options: [-e NVIDIA_VISIBLE_DEVICES=all]

initialization_commands: []  # For a private image, put its registry's `docker login` here.

available_node_types:
  head:
    resources: {CPU: 2}
    node_config:
      InstanceType: m6i.xlarge
      ImageId: ami-SET-ME  # Ubuntu with Docker.
      IamInstanceProfile: {Name: gestures-head}  # It also needs the right to start workers.
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g5.2xlarge
      ImageId: ami-SET-ME  # The same, with NVIDIA's container runtime and a driver for CUDA 13.
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: gestures-worker}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}
head_node_type: head

setup_commands: []
head_setup_commands:
  - pip install --user --constraint /opt/gestures/constraints.txt boto3
head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
