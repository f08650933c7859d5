apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: sandboxtemplates.space.internal
spec:
  group: space.internal
  scope: Namespaced
  names: {kind: SandboxTemplate, plural: sandboxtemplates, singular: sandboxtemplate, categories: [space]}
  versions:
    - name: v1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Ready, type: string, jsonPath: '.status.conditions[0].status'}
        - {name: Image, type: string, jsonPath: .spec.image}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: A template, which is built again at each change.
          type: object
          required: [spec]
          properties:
            status: {type: object, x-kubernetes-preserve-unknown-fields: true}
            spec:
              type: object
              required: [image]
              properties:
                image: {type: string, description: 'A registry reference, or another template.'}
                run: {type: array, items: {type: string}, description: Shell lines that are its steps.}
                start: {type: string, description: A shell line that is running in every sandbox.}
                ready: {type: string, description: A shell line that must succeed before it is saved.}
                cpus: {type: integer, minimum: 1, maximum: 32}
                memory: {type: string, maxLength: 32, description: Such as 512Mi.}
                disk: {type: string, maxLength: 32, description: Such as 4Gi.}
                policy:
                  description: What its build may reach, with the keys of a policy file.
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
