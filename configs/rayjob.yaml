# A KubeRay RayJob that grows from 1 to 64 worker pods, and resumes its store on each retry.
#
# It needs:
# - an image with this version of lensloop, installed from a wheel, and with your config and simulator in /app;
# - a secret "lensloop-s3" with AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_REGION;
# - a KubeRay that knows authOptions. It makes the cluster's token.
#
# KubeRay does not retry a job whose status it cannot read for 300 s. Delete such a job and apply this file again.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: lensloop
spec:
  entrypoint: lensloop run /app/run.toml --store s3://my-bucket/run.zarr --address auto --workers 64 --resume
  backoffLimit: 5
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"                  # the head runs the driver and the learner, and no simulation
        disable-usage-stats: "true"
      template:
        spec:
          containers:
            - name: ray-head
              image: registry.example.org/my-lensloop:0.1.0
              env:
                - { name: RAY_USAGE_STATS_REPORT_URL, value: "off" }
              envFrom:
                - secretRef: { name: lensloop-s3 }   # only the driver touches the store
              resources:
                requests: { cpu: "4", memory: 16Gi }
                limits: { cpu: "4", memory: 16Gi }
    workerGroupSpecs:
      - groupName: simulators
        replicas: 1
        minReplicas: 0
        maxReplicas: 64
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: ray-worker
                image: registry.example.org/my-lensloop:0.1.0
                resources:             # what one simulation asks for in [simulator], and some memory for Ray
                  requests: { cpu: "16", memory: 96Gi }
                  limits: { cpu: "16", memory: 96Gi }
