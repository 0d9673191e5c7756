# yaml-language-server: $schema=../../../specs/schemas/berth.schema.json
apiVersion: berth/v1
kind: Conversation
metadata:
  name: support-desk
  labels: {team: support}
spec:
  platform: teams
  id: "19:00000000000000000000000000000001@thread.tacv2"
  profile: assistant
---
# Refuses work, and keeps its HOME and workspace for the next launch.
apiVersion: berth/v1
kind: Conversation
metadata:
  name: support-launch
  labels: {team: support}
spec:
  platform: teams
  id: "19:00000000000000000000000000000002@thread.tacv2"
  profile: assistant
  state: Stopped
