"""Lists, patches and watches conversations with the official client. Reads $KUBECONFIG."""

from kubernetes import client, config, dynamic, watch

CONVERSATIONS = ("berth", "v1", "conversations")

config.load_kube_config()
api = client.CustomObjectsApi()


def names(listing):
    return [item["metadata"]["name"] for item in listing["items"]]


first = api.list_cluster_custom_object(*CONVERSATIONS, limit=1)
rest = api.list_cluster_custom_object(*CONVERSATIONS, _continue=first["metadata"]["continue"])
print("pages:", names(first), names(rest))

change = {"metadata": {"labels": {"team": "eng"}}, "spec": {"idleTimeout": "1h"}}
patched = api.patch_cluster_custom_object(*CONVERSATIONS, "two", change)
print("patched:", patched["spec"]["idleTimeout"])

selected = dynamic.DynamicClient(api.api_client).resources.get(api_version="berth/v1", kind="Conversation")
print("selected:", names(selected.get(label_selector="team=eng").to_dict()))

# The watch starts from the first page's version, so it replays both the patch and the deletion.
api.delete_cluster_custom_object(*CONVERSATIONS, "two")
for event in watch.Watch().stream(
    api.list_cluster_custom_object,
    *CONVERSATIONS,
    label_selector="team=eng",
    resource_version=first["metadata"]["resourceVersion"],
    timeout_seconds=90,
):
    if event["type"] != "MODIFIED":
        print("watched:", event["type"], event["object"]["metadata"]["name"])
    if event["type"] == "DELETED":
        break
