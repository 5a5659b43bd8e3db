# One v6e-16 slice: four hosts of four chips. Replace IMAGE and BUCKET, then
#   kubectl apply -f jobset.yaml
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: reasonjax
  annotations:
    # Each slice gets a node pool to itself.
    alpha.jobset.sigs.k8s.io/exclusive-topology: cloud.google.com/gke-nodepool
spec:
  failurePolicy:
    maxRestarts: 5 # each restarts every host, and the run resumes from its last checkpoint
  replicatedJobs:
    - name: slice
      replicas: 1 # slices
      template:
        spec:
          parallelism: 4 # hosts in a slice
          completions: 4
          completionMode: Indexed
          backoffLimit: 0 # one host cannot rejoin alone
          template:
            spec:
              restartPolicy: Never
              serviceAccountName: reasonjax # must be able to write to the bucket
              terminationGracePeriodSeconds: 300 # time to save after SIGTERM
              nodeSelector:
                cloud.google.com/gke-tpu-accelerator: tpu-v6e-slice
                cloud.google.com/gke-tpu-topology: 4x4
              containers:
                - name: reasonjax
                  image: IMAGE
                  args: [train, grpo, --out, "gs://BUCKET/runs/grpo"]
                  env:
                    - name: JAX_COMPILATION_CACHE_DIR
                      value: gs://BUCKET/runs/jax-cache
                    - name: HF_TOKEN
                      valueFrom:
                        secretKeyRef: { name: reasonjax, key: HF_TOKEN, optional: true }
                  ports:
                    - containerPort: 8471 # between the hosts of a slice
                    - containerPort: 8080 # between slices
                    - containerPort: 8482 # jax.distributed's coordinator
                  resources:
                    limits:
                      google.com/tpu: 4
