# It needs a Secret named tandem-keys, with the keys `callers` and `engine`.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - engine.yaml
  - preprocess.yaml
configMapGenerator:
  - name: tandem
    literals:
      - TANDEM_MODEL=HuggingFaceTB/SmolLM2-135M-Instruct
# Set newName to where you pushed each image.
images:
  - { name: tandem-preprocess, newTag: 0.1.0 }
  - { name: tandem-engine-cpu, newTag: 0.1.0 }
