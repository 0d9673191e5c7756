# yaml-language-server: $schema=../../specs/schemas/berth.schema.json
# A channel that has no record of its own gets the connector's first profile.
apiVersion: berth/v1
kind: Connector
metadata:
  name: slack-bot
spec:
  platforms: [slack]
  profiles: [assistant, builder]
---
apiVersion: berth/v1
kind: Connector
metadata:
  name: office-bot
spec:
  platforms: [teams, google-chat]
  profiles: [assistant]
