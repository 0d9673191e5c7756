//! What only Kubernetes has. The daemon always has the example's Role, in a namespace that enforces the
//! restricted Pod Security Standard. Every address here lies in the test's own network namespaces.

use std::process::Command;

use crate::{backup, support::*};

fn start() -> (Berth<'static>, &'static Cluster) {
    let engine = Engine::shared(Kind::Cluster);
    (Berth::start(engine), engine.cluster.as_ref().unwrap())
}

fn pod(berth: &Berth, conversation: &str) -> Value {
    berth
        .engine
        .api()
        .get(&format!("pods/{}", berth.container(conversation)))
}

/// Whether a run can open a connection.
fn reaches(berth: &Berth, conversation: &str, address: &str) -> bool {
    berth
        .sh(conversation, &format!("nc -w 1 {address} -e true"))
        .outcome()
        .code
        == 0
}

#[test]
fn a_pod_runs_by_digest_without_a_token_and_its_claims_outlive_it() {
    let (berth, cluster) = start();
    assert_eq!(
        berth
            .sh(
                "one",
                "find /var/run /run /.berth/link -type f 2>/dev/null; env | grep SECRET; true"
            )
            .ok(),
        ""
    );
    assert_contains!(
        pod(&berth, "one")["spec"]["containers"][0]["image"],
        "berth-test/busybox@sha256:"
    );
    berth.cli("stop one").ok();
    let selector = format!("berth.install={}", berth.install);
    assert_eq!(cluster.list("pods", &selector), [Value::Null; 0]);
    let claims = cluster.list("persistentvolumeclaims", &selector);
    assert_eq!(
        claims
            .iter()
            .map(|claim| claim["metadata"]["ownerReferences"].is_null())
            .collect::<Vec<_>>(),
        [true; 2]
    );
    assert_contains!(berth.cli("doctor").ok(), "kubernetes v1.");
    assert_contains!(berth.cli("storage usage").ok(), "In all: 20.00 GiB");
    assert!(!berth.events().contains("Removed"), "{}", berth.events());
}

#[test]
fn a_warm_turn_and_a_live_run_need_no_api_server() {
    let engine = Engine::shared(Kind::Cluster);
    let mut berth = Berth::new(engine).with("--resync 1h");
    // The daemon acts as an account of this test's own, whose rights can be taken away.
    let mut config: Value =
        serde_json::from_slice(&fs::read(&engine.env["KUBECONFIG"]).unwrap()).unwrap();
    engine.cli("create serviceaccount doomed").ok();
    engine
        .cli("create rolebinding doomed --role berth --serviceaccount berth:doomed")
        .ok();
    config["users"][0]["user"]["token"] = engine.cli("create token doomed").ok().into();
    fs::write(berth.path("kubeconfig"), config.to_string()).unwrap();
    berth
        .env
        .push(("KUBECONFIG", berth.path("kubeconfig").into()));
    let mut berth = berth.started();
    let job = Job::start(&berth, "one", "echo finished");
    engine
        .cli(&format!(
            "wait --for condition=Ready pod/{}",
            berth.container("one")
        ))
        .ok();
    sleep(2.0);

    engine.cli("delete rolebinding doomed").ok();
    eventually("its rights are gone", || {
        berth
            .cli("doctor")
            .outcome()
            .stdout
            .contains("may not create pods")
    });
    sleep(1.0);
    assert_eq!(berth.sh("one", "echo warm").ok(), "warm");
    berth.restart();
    assert_contains!(berth.refusal("one"), "EngineUnavailable", "forbidden");
    assert_eq!(job.finish(), "finished");
}

#[test]
fn each_network_mode_has_its_policy() {
    let (berth, cluster) = start();
    let modes = [
        ("one", "Proxy"),
        ("none", "None"),
        ("bridge", "Bridge"),
        ("other", "Bridge"),
    ];
    let woken = modes.map(|(name, mode)| {
        berth.declare(name, json!({"network": {"mode": mode}}));
        Job::spawn(&mut berth.sh(name, "nc -ll -p 7000 -e true >/dev/null 2>&1 &"))
    });
    for mut job in woken {
        job.ok();
    }
    let (hub, other) = (
        cluster.registry.replace(':', " "),
        text(&pod(&berth, "other")["status"]["podIP"]),
    );
    assert_eq!(
        ["one", "none", "bridge"].map(|name| reaches(&berth, name, &hub)),
        [false, false, true]
    );
    assert_eq!(
        [7000, 3130].map(|port| reaches(&berth, "bridge", &format!("{other} {port}"))),
        [false; 2]
    );
    assert!(reaches(&berth, "other", &format!("{other} 7000")));
}

#[test]
fn a_caller_without_the_key_neither_gets_in_nor_cuts_the_daemon_off() {
    let (berth, _) = start();
    let job = Job::start(&berth, "one", "echo alive");
    let address = text(&pod(&berth, "one")["status"]["podIP"]);
    let stranger = Command::new("curl")
        .args(["-sSk", "--noproxy", "*", &format!("https://{address}:3130")])
        .outcome();
    assert_contains!(stranger.stderr, "certificate required");
    berth
        .sh(
            "one",
            &format!("for i in $(seq 50); do sleep 60 | nc {address} 3130 & done >/dev/null 2>&1"),
        )
        .ok();
    assert!(!berth.log().contains("lost the supervisor"));
    let mut berth = berth;
    berth.restart();
    assert_eq!(job.finish(), "alive");
}

#[test]
fn what_a_cluster_cannot_give_is_refused_by_name() {
    let (berth, _) = start();
    let one = |spec| {
        record(
            "Conversation",
            "one",
            merged(json!({"platform": "slack"}), spec),
        )
    };
    let cases = [
        (
            one(json!({"mounts": [{"source": "/srv/a", "target": "/a"}]})),
            "cannot give host folders; remove `mounts.0`",
        ),
        (
            one(json!({"workspace": "/srv/a"})),
            "cannot give host folders; remove `workspace`",
        ),
        (
            one(json!({"limits": {"pids": 64}})),
            "cannot enforce `limits.pids` of 64",
        ),
        (
            one(json!({"admin": true})),
            "cannot give the host home; remove `admin`",
        ),
        (
            berth.runtime_record(json!({"adminHostHome": true})),
            "cannot give the host home",
        ),
        (
            berth.runtime_record(json!({"admins": ["slack:ADMIN"]})),
            "cannot give sudo threads",
        ),
        (
            berth.runtime_record(json!({"gatewaySockets": "/run/gateway"})),
            "remove `gatewaySockets`",
        ),
        (
            berth.runtime_record(json!({"cluster": {"podPidsLimit": null}})),
            "state that in the Runtime's `cluster.podPidsLimit`",
        ),
    ];
    for (record, why) in cases {
        let runtime = (record["kind"] != "Runtime").then(|| berth.runtime_record(json!({})));
        let offline = berth.feed(
            "validate -",
            &Vec::from_iter(runtime.into_iter().chain([record.clone()])),
        );
        assert_contains!(offline.stdout + &offline.stderr, why);
        assert_contains!(
            berth.feed("apply -f -", &[record]).stderr,
            why,
            "nothing was changed"
        );
    }
    assert_contains!(
        berth
            .cli("sudo on one --thread t --as slack:ADMIN")
            .fails(1),
        "cannot give sudo threads"
    );

    berth.runtime(json!({"cluster": {"podPidsLimit": 64}, "defaults": {"limits": {"pids": 64}}}));
    assert_contains!(
        berth.sh("one", "touch ran").fails(125),
        "LimitUnenforceable",
        "limits.pids",
        "podPidsLimit"
    );
    assert!(!berth.workspace("one").join("ran").exists() && berth.all_containers().is_empty());
}

#[test]
fn a_cluster_that_does_not_enforce_network_policy_gets_no_work() {
    let engine = Engine::start(Kind::ClusterWithoutPolicies);
    let berth = Berth::start(&engine);
    assert_contains!(
        berth.sh("one", "touch ran").fails(125),
        "Unsupported",
        "does not enforce NetworkPolicy"
    );
    assert!(!berth.workspace("one").join("ran").exists() && berth.all_containers().is_empty());
}

#[test]
fn what_keeps_a_pod_from_running_appears_as_a_condition() {
    let berth = Berth::new(Engine::shared(Kind::Cluster))
        .with("--engine-timeout 8s")
        .started();
    berth.declare("large", json!({"limits": {"memory": "900t"}}));
    let mut large = Job::spawn(&mut berth.sh("large", "true"));

    // On a busy machine, a healthy Pod may take longer than that timeout too.
    berth.once_served("one", "true");
    let mut job = Job::start(&berth, "one", "true");
    let name = berth.container("one");
    let eviction =
        json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}});
    berth
        .engine
        .api()
        .post(&format!("pods/{name}/eviction"), eviction);
    assert_contains!(job.fails(125), "Lost");
    eventually("status says why", || {
        berth
            .condition("one", "Interrupted")
            .to_string()
            .contains("evicted it: Eviction API")
    });
    berth.once_served("one", "true");

    assert_contains!(large.fails(125), "Unschedulable", "Insufficient memory");
    assert_eq!(berth.condition("large", "Ready")["reason"], "Unschedulable");
    assert_contains!(
        berth.cli("doctor").ok(),
        "large is blocked",
        "Lower its limits"
    );
    berth.declare("large", json!({"image": "berth-test/nowhere"}));
    eventually("status says why", || {
        berth
            .condition("large", "ImageReady")
            .to_string()
            .contains("cannot be pulled")
    });
}

#[test]
fn a_mistyped_storage_class_is_named_and_can_be_corrected() {
    let berth = Berth::new(Engine::shared(Kind::Cluster))
        .with("--engine-timeout 8s")
        .started();
    berth.runtime(json!({"cluster": {"storageClass": "nope"}}));
    assert_contains!(
        berth.refusal("one"),
        "Unschedulable",
        "cluster.storageClass"
    );
    assert_contains!(
        berth.cli("backup backup").fails(3),
        "conversations/one/home is left out"
    );
    berth.runtime(json!({}));
    berth.once_served("one", "touch ~/note");
    berth.runtime(json!({"cluster": {"homeSize": "1g"}}));
    berth.cli("stop one").ok();
    berth.once_served("one", "test -e ~/note");
}

#[test]
fn a_stream_loses_nothing_when_its_connection_breaks() {
    let (berth, _) = start();
    let mut job = Job::start(&berth, "one", "cat");
    job.say("");
    let address = text(&pod(&berth, "one")["status"]["podIP"]);
    for round in 1..=3 {
        Command::new("ss").args(["--kill", "dst", &address]).ok();
        job.say(&round.to_string());
        assert_eq!(job.line(), round.to_string());
    }
    assert_eq!(berth.log().matches("lost the supervisor").count(), 3);
    drop(job.child.stdin.take());
    job.ok();
}

#[test]
fn a_stale_image_refuses_new_work_until_it_is_built_and_pushed() {
    let (mut berth, _) = start();
    // It runs in the hub's network namespace, since that is where the registry is.
    let builder = Engine::start(Kind::Docker);
    berth.env.push((
        "CONTAINER_HOST",
        format!("unix://{}", builder.socket.display()).into(),
    ));
    let write = |version: &str| {
        fs::create_dir_all(berth.path("context")).unwrap();
        fs::write(
            berth.path("context/Containerfile"),
            format!("FROM {BUSYBOX}\nENV VERSION={version}\n"),
        )
        .unwrap();
    };
    write("1");
    berth.runtime(json!({"cluster": {"registry": "127.0.0.1:5000/team"}}));
    berth.apply(&[record(
        "Image",
        "tools",
        json!({"reference": "berth-test/tools", "build": {"context": berth.path("context")}}),
    )]);
    berth.declare("one", json!({"image": "berth-test/tools"}));
    assert_contains!(
        berth.refusal("one"),
        "ImageMissing",
        "berth image build tools -f"
    );
    berth.cli("image build").ok();
    let long = Job::start(&berth, "one", "echo $VERSION; cat ~/note");

    write("2");
    sleep(1.0);
    assert_contains!(
        berth.refusal("one"),
        "ImageStale",
        "Containerfile changed",
        "berth image build"
    );
    berth.cli("image build").ok();
    assert_eq!(
        berth.sh("one", "echo kept > ~/note; echo $VERSION").ok(),
        "2"
    );
    assert_eq!(long.finish(), "1\nkept");
}

#[test]
fn purge_resets_a_home_or_deletes_both_claims() {
    let (berth, cluster) = start();
    berth.sh("one", "touch note ~/note").ok();
    berth.cli("stop one").ok();
    berth.cli("storage purge one --yes").ok();
    assert_eq!(
        berth.sh("one", "touch ~/new; ls ~; ls note").ok(),
        "new\nnote"
    );
    berth.cli("delete conversation one").ok();
    berth.cli("storage purge one --yes").ok();
    assert_eq!(
        cluster.list(
            "persistentvolumeclaims",
            &format!("berth.install={}", berth.install)
        ),
        [Value::Null; 0]
    );
}

/// Follows docs/kubernetes.md: the daemon runs in the cluster, and gets a host's backup.
#[test]
fn the_example_runs_the_daemon_in_the_cluster_and_restores_a_backup_from_a_host() {
    let host = Berth::start(Engine::shared(Kind::Docker));
    host.runtime(json!({"admins": ["slack:ADMIN"]}));
    host.sh("one", backup::FILL).ok();
    host.cli("sudo on one --thread t --as slack:ADMIN").ok();
    let files = host.sh("one", backup::DESCRIBE).ok();
    host.cli("backup backup").ok();

    let (engine, example) = (
        Engine::shared(Kind::Cluster),
        repository().join("examples/kubernetes"),
    );
    let manifest = fs::read_to_string(example.join("daemon.yaml")).unwrap();
    fs::write(
        host.path("daemon.yaml"),
        manifest.replace("registry.example/team/berth:0.1.0", OWN_IMAGE),
    )
    .unwrap();
    engine.cli("apply -f").arg(host.path("daemon.yaml")).ok();
    let berth = |arguments: &str| engine.cli(&format!("exec -i berth-0 -- berth {arguments}"));
    let is_up = || {
        eventually("the daemon serves", || {
            berth("get runtimes").outcome().code == 0
        })
    };
    is_up();
    berth("apply -f -")
        .stdin(fs::File::open(example.join("runtime.yaml")).unwrap())
        .ok();
    let restored = berth("restore - --yes")
        .stdin(fs::File::open(host.path("backup")).unwrap())
        .outcome();
    assert_contains!(
        restored.stderr,
        "admins is left out",
        "sharedFolders is left out",
        "sudo is off"
    );
    assert_eq!(berth("run one -- sh -c").arg(backup::DESCRIBE).ok(), files);

    let run = berth("run one -d -- sh -c")
        .arg("until [ -e go ]; do sleep 0.1; done; echo finished")
        .ok();
    engine.remove("berth-0");
    is_up();
    berth("run one -- touch go").ok();
    assert_eq!(berth(&format!("attach {run}")).ok(), "finished");
    engine.cli("delete -f").arg(host.path("daemon.yaml")).ok();
}

#[test]
fn conversations_spread_over_two_nodes_under_a_quota_and_one_is_lost() {
    let engine = Engine::start(Kind::TwoNodes);
    engine
        .cli("create quota all --hard requests.cpu=4,requests.memory=8Gi,limits.cpu=8,limits.memory=8Gi")
        .ok();
    let berth = Berth::new(&engine).with("--grace 8s").started();
    berth.runtime(json!({"defaults": {"limits": {"cpus": 0.5, "memory": "128m"}}}));
    berth.declare("two", json!({}));
    let [stays, mut goes] = [("one", "node-2"), ("two", "node-1")].map(|(name, closed)| {
        engine.cli(&format!("cordon {closed}")).ok();
        let job = Job::start(&berth, name, "cat ~/note");
        engine.cli(&format!("uncordon {closed}")).ok();
        job
    });
    assert_eq!(
        ["one", "two"].map(|name| pod(&berth, name)["spec"]["nodeName"].take()),
        ["node-1", "node-2"]
    );

    engine
        .cluster
        .as_ref()
        .unwrap()
        .script("lose")
        .arg("node-2")
        .ok();
    berth.declare("one", json!({"limits": {"pids": 2000}}));
    berth.sh("one", "echo shared > ~/note").ok();
    assert_contains!(goes.fails(125), "Lost");
    eventually("status says why", || {
        berth.condition("two", "Ready")["reason"] == "NodeLost"
    });
    assert_contains!(
        berth.refusal("two"),
        "NodeLost",
        "kubectl delete node node-2"
    );
    assert_eq!(stays.finish(), "shared");
    assert_eq!(
        berth.homes().len(),
        2,
        "no empty HOME stands in for the one that cannot be reached"
    );
}
