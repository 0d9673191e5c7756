//! A change from one engine to the other, under one account.

use crate::support::{
    relay::{Fault, Relay},
    *,
};

/// Names both engines' sockets, so that the Runtime alone chooses. Docker is behind the relay.
pub fn reach_both_engines(berth: &mut Berth) -> Relay {
    let relay = Relay::before(berth).open();
    let (_, docker) = berth.env.pop().unwrap();
    let podman = format!("unix://{}", Engine::shared(Kind::Podman).socket.display());
    berth.env = vec![("DOCKER_HOST", docker), ("CONTAINER_HOST", podman.into())];
    relay
}

fn on_docker() -> (Berth<'static>, Relay) {
    let mut berth = Berth::new(Engine::shared(Kind::DockerThroughGroup)).with("--resync 1s");
    let relay = reach_both_engines(&mut berth);
    berth.serve();
    berth.runtime(json!({"engine": "docker"}));
    berth.declare("one", json!({}));
    (berth, relay)
}

fn containers_on_podman(berth: &Berth) -> String {
    let list = format!("ps -aq --filter label=berth.install={}", berth.install);
    Engine::shared(Kind::Podman).cli(&list).ok()
}

#[test]
fn a_home_stays_through_a_change_of_engine_and_back() {
    let (berth, _) = on_docker();
    let append = "if [ -e /.dockerenv ]; then echo docker; else echo podman; fi >> ~/engines
        cp ~/engines copy; echo $(cat ~/engines)";
    assert_eq!(berth.once_served("one", append), "docker");

    berth.runtime(json!({"engine": "podman"}));
    assert_eq!(berth.once_served("one", append), "docker podman");
    eventually("Docker has nothing left", || {
        berth.all_containers().is_empty()
    });

    berth.runtime(json!({"engine": "docker"}));
    assert_eq!(berth.once_served("one", append), "docker podman docker");
    eventually("Podman has nothing left", || {
        containers_on_podman(&berth).is_empty()
    });
}

#[test]
fn a_purge_names_what_is_left_on_the_earlier_engine_until_it_has_gone() {
    let (berth, docker) = on_docker();
    berth.once_served("one", "touch ~/note /tmp/note");
    berth.cli("stop one").ok();
    docker.rule(|_| Fault::Status(500));
    berth.runtime(json!({"engine": "podman"}));
    berth.once_served("one", "cat ~/note");
    berth.cli("delete conversation one").ok();

    for _ in 0..2 {
        let outcome = berth.cli("storage purge one --yes").outcome();
        assert_eq!(outcome.code, 3, "{outcome:?}");
        let is_kept = |line: &str| line.starts_with("kept") && line.contains("container");
        assert!(outcome.stdout.lines().any(is_kept), "{outcome:?}");
    }
    assert_eq!(berth.homes(), [""; 0]);
    assert_eq!(containers_on_podman(&berth), "");
    assert_eq!(berth.all_containers().len(), 1);

    docker.rule(|_| Fault::None);
    eventually("the container has gone", || {
        berth.all_containers().is_empty()
    });
    eventually("nothing is kept", || {
        let outcome = berth.cli("storage purge one --yes").outcome();
        outcome.stderr.contains("keeps nothing")
    });
    let links = fs::read_dir(berth.state.join("containers")).unwrap();
    assert_eq!(links.count(), 0);
}
