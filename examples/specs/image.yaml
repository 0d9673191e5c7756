# yaml-language-server: $schema=../../specs/schemas/berth.schema.json
apiVersion: berth/v1
kind: Image
metadata:
  name: tools
spec:
  reference: example/tools:latest
  build:
    context: ./tools
