# Serves SemGest. Set each `run`, and then:  serve run serve_apps/semgest.yaml
# The `applications` can also be copied unchanged into a RayService's serveConfigV2.
http_options:
  host: 127.0.0.1  # Other hosts need GESTURES_API_KEY, or `no_auth: true` in every `args`.
  port: 8000
controller_options:
  runtime_env:
    env_vars:  # The proxy and the replicas inherit these. The first installs the proxy's limits.
      RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH: gestures.serving.packets.middleware
      RAY_worker_niceness: "0"
      RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD: "0"
      RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP: "0"
      MALLOC_MMAP_THRESHOLD_: "33554432"
      MALLOC_TRIM_THRESHOLD_: "67108864"
logging_config:
  enable_access_log: false
applications:
  - name: gestures
    route_prefix: /
    import_path: gestures.serving.deployments:api
    args:
      models: [semgest]
  - name: gestures-semgest
    route_prefix: /v1/models/semgest/stream
    import_path: gestures.serving.deployments:model
    args:
      run: runs/semgest
      cpus: 1
      gpus: 0  # A fraction such as 0.25 shares a GPU.
      autoscaling: {min_replicas: 1, max_replicas: 8, target_ongoing_requests: 4}
