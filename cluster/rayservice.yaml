# Serves both generators on an autoscaling group of GPU pods. Set the image and the bucket, make
# the secrets that docs/cluster.md lists, then: kubectl apply -f cluster/rayservice.yaml
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: gestures
spec:
  # After an upgrade, KubeRay deletes the old cluster without draining it, by default after 60 s.
  # Requests get 300 s to finish, as in a scale-down, and the rest covers the switch of traffic.
  rayClusterDeletionDelaySeconds: 360
  serveConfigV2: |
    applications:
      - name: gestures
        route_prefix: /
        import_path: gestures.serving.deployments:api
        args:
          models: [semgest, stargate]
      - name: gestures-semgest
        route_prefix: /v1/models/semgest/stream
        import_path: gestures.serving.deployments:model
        args:
          run: s3://my-bucket/runs/semgest
          cpus: 1
          gpus: 0.25
      - name: gestures-stargate
        route_prefix: /v1/models/stargate/stream
        import_path: gestures.serving.deployments:model
        args:
          run: s3://my-bucket/runs/stargate
          cpus: 1
          gpus: 0.25
  rayClusterConfig:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          containers:
            - name: head
              image: gestures:0.1.0
              envFrom:
                - secretRef: {name: gestures-api}
                - secretRef: {name: gestures-storage, optional: true}
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            restartPolicy: Never
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: gestures:0.1.0
                envFrom:
                  - secretRef: {name: gestures-api}
                  - secretRef: {name: gestures-storage, optional: true}
                resources:
                  requests: {cpu: "4", memory: 16Gi, nvidia.com/gpu: 1}
                  limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: 1}
