# yaml-language-server: $schema=../../../specs/schemas/berth.schema.json
apiVersion: berth/v1
kind: Conversation
metadata:
  name: eng-backend
  labels: {team: eng}
spec:
  platform: slack
  id: C0000000001
  profile: builder
  workspace: /srv/shared/backend
  env:
    CI: true
---
# Kept up, so that nobody waits for a container during an incident.
apiVersion: berth/v1
kind: Conversation
metadata:
  name: eng-incidents
  labels: {team: eng}
spec:
  platform: slack
  id: C0000000002
  profile: builder
  state: Running
  mounts:
    - {source: /srv/shared/runbooks, target: /mnt/runbooks, readOnly: true}
