# Replaces the built-in record, so that ./image can be edited. After each edit: berth image build
apiVersion: berth/v1
kind: Image
metadata:
  name: runtime
spec:
  reference: berth/runtime:latest
  build:
    context: ./image
