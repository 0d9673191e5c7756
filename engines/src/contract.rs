//! What every engine has to do, checked through the traits alone. The fake engine and the real ones run the same
//! suite. It panics at the first thing that is wrong.

use std::{sync::Arc, time::Duration};

use berth_controllers::{Blueprint, ContainerName, EngineState, Halted, ImageId, Listed};
use berth_specs::{Name, Reason, Role, Settings};
use berth_supervisor::protocol::{Control, Finish, Launch, Message, Purpose};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use crate::{Changed, Context, Engine, Kept, Place, Presence, home};

/// Only ends a failure, so it is generous.
const DEADLINE: Duration = Duration::from_secs(90);

/// `conversation` is declared in the context's catalog, with an image that the engine has and that has a shell.
pub async fn check(engine: &dyn Engine, context: &Context, conversation: &Name) {
    let settings = context
        .catalog()
        .settings(conversation)
        .expect("the conversation is declared");
    engine.info().await.expect("the engine answers");
    assert_eq!(
        engine.list().await.unwrap(),
        [],
        "a new install has no containers"
    );
    let image = check_images(engine, &settings).await;
    let kept = make_trees(engine, context, &settings).await;
    let suite = Suite {
        engine,
        context,
        settings,
        image,
        kept,
    };

    let blueprint = suite.a_design_is_stable_and_follows_the_limits().await;
    suite.a_start_connects_and_is_listed(&blueprint).await;
    suite
        .run(
            &blueprint,
            "write",
            "echo kept > $HOME/note; echo kept > note",
        )
        .await;
    suite
        .a_stop_is_an_event_and_can_be_repeated(&blueprint)
        .await;
    suite.files_are_still_there(&blueprint, "after-stop").await;
    suite.a_removal_can_be_repeated(&blueprint).await;
    suite
        .files_are_still_there(&blueprint, "after-removal")
        .await;
    suite.a_removal_can_be_repeated(&blueprint).await;
    suite.an_unknown_container_is_no_failure().await;
    suite.its_volumes_are_listed_and_removed().await;
}

async fn check_images(engine: &dyn Engine, settings: &Settings) -> ImageId {
    let image = engine.resolve(&settings.image).await.unwrap();
    assert_eq!(engine.resolve(&settings.image).await.unwrap(), image);
    let absent = format!("{}:no-such-tag", settings.image.repository());
    let refusal = engine.resolve(&absent.parse().unwrap()).await.unwrap_err();
    assert_eq!(refusal.reason, Reason::ImageMissing, "{refusal}");
    image
}

async fn make_trees(engine: &dyn Engine, context: &Context, settings: &Settings) -> Arc<Kept> {
    let mut kept = Kept {
        name: settings.name.clone(),
        identity: settings.identity.clone(),
        folder: settings.name.clone(),
        former_names: Vec::new(),
        trees: Vec::new(),
    };
    for holds in engine.trees_for(&[Role::Standard]) {
        let place = engine.new_place(&kept, holds, None);
        if let Some(volume) = place.volume() {
            assert_eq!(engine.is_ours(volume).await.unwrap(), None);
            // The second time is as after a crash.
            for _ in 0..2 {
                engine.create_volume(&kept, holds, volume).await.unwrap();
            }
        } else {
            home::make(&context.layout, &kept, holds).unwrap();
        }
        kept.set_place(holds, Some(place));
    }
    Arc::new(kept)
}

struct Suite<'a> {
    engine: &'a dyn Engine,
    context: &'a Context,
    settings: Settings,
    image: ImageId,
    kept: Arc<Kept>,
}

impl Suite<'_> {
    async fn design(&self, settings: &Settings) -> Blueprint {
        let settings = Arc::new(settings.clone());
        let designed = self
            .engine
            .design(settings, self.image.clone(), &[Role::Standard], &self.kept)
            .await;
        let [blueprint] = designed
            .unwrap()
            .try_into()
            .expect("one role has one container");
        blueprint
    }

    /// Waits for the listing to be `expected`, since an engine's listing may lag behind its answers.
    async fn is_listed_as(&self, blueprint: &Blueprint, state: Option<EngineState>) {
        let expected = Vec::from_iter(state.map(|state| Listed {
            name: blueprint.name.clone(),
            conversation: self.settings.name.clone(),
            role: Role::Standard,
            fingerprint: blueprint.fingerprint.clone(),
            state,
        }));
        let settled = async {
            while self.engine.list().await.unwrap() != expected {
                sleep(Duration::from_millis(20)).await;
            }
        };
        if timeout(DEADLINE, settled).await.is_err() {
            assert_eq!(self.engine.list().await.unwrap(), expected);
        }
    }

    /// Runs a script that is to succeed.
    async fn run(&self, blueprint: &Blueprint, name: &str, script: &str) {
        let presence = self
            .context
            .supervisors
            .presence(&blueprint.name)
            .borrow()
            .clone();
        let Presence::Connected(link) = presence else {
            panic!("the supervisor is not connected: {presence:?}");
        };
        link.send(Control::Launch(Box::new(Launch {
            run: name.into(),
            command: ["sh", "-c", script].map(String::from).into(),
            directory: blueprint.workspace.clone(),
            ..Launch::default()
        })));
        let mut output = link.open(Purpose::Output {
            run: name.into(),
            offset: 0,
        });
        loop {
            match timeout(DEADLINE, output.recv()).await.unwrap() {
                Some(Message::Finish(Finish::Exit(exit))) => {
                    return assert_eq!(exit.code, 0, "{script}");
                }
                Some(_) => {}
                None => panic!("the supervisor hung up during `{script}`"),
            }
        }
    }

    async fn a_design_is_stable_and_follows_the_limits(&self) -> Blueprint {
        let blueprint = self.design(&self.settings).await;
        assert_eq!(
            self.design(&self.settings).await.fingerprint,
            blueprint.fingerprint
        );
        assert_eq!(blueprint.fingerprint.image, self.image);

        let mut changed = self.settings.clone();
        changed
            .env
            .insert("ADDED".parse().unwrap(), "1".parse().unwrap());
        assert_eq!(
            self.design(&changed).await.name,
            blueprint.name,
            "a variable needs no new container"
        );
        changed.limits.pids = Some("2000".parse().unwrap());
        let other = self.design(&changed).await;
        assert_ne!(other.name, blueprint.name);
        assert_eq!(
            other.fingerprint.differences(&blueprint.fingerprint),
            "limits.pids"
        );
        assert_eq!(
            self.engine.list().await.unwrap(),
            [],
            "a design creates nothing"
        );
        blueprint
    }

    async fn a_start_connects_and_is_listed(&self, blueprint: &Blueprint) {
        self.engine.start(blueprint, &self.kept, &[]).await.unwrap();
        assert!(self.context.supervisors.is_connected(&blueprint.name));
        self.is_listed_as(blueprint, Some(EngineState::Running))
            .await;
    }

    async fn a_stop_is_an_event_and_can_be_repeated(&self, blueprint: &Blueprint) {
        let heard = watch::Sender::new(false);
        let notify = |changed| {
            if changed == Changed::Containers {
                heard.send_replace(true);
            }
        };
        // The stream of events says nothing when it is ready, so containers come and go until one is heard of.
        let end_until_heard = async {
            loop {
                assert!(self.context.supervisors.shut_down(&blueprint.name).await);
                let was_heard =
                    timeout(Duration::from_secs(5), heard.subscribe().wait_for(|it| *it))
                        .await
                        .is_ok();
                self.engine.stop(&blueprint.name).await.unwrap();
                self.engine.start(blueprint, &self.kept, &[]).await.unwrap();
                if was_heard {
                    break;
                }
            }
        };
        tokio::select! {
            ended = self.engine.read_events(&notify) => panic!("the events ended: {ended:?}"),
            heard = timeout(DEADLINE, end_until_heard) => heard.expect("a container's end is an event"),
        }

        let halted = self.engine.stop(&blueprint.name).await.unwrap();
        assert!(!self.context.supervisors.is_connected(&blueprint.name));
        self.is_listed_as(
            blueprint,
            (halted == Halted::Kept).then_some(EngineState::Stopped),
        )
        .await;
        assert_eq!(self.engine.stop(&blueprint.name).await.unwrap(), halted);
    }

    async fn files_are_still_there(&self, blueprint: &Blueprint, run: &str) {
        self.a_start_connects_and_is_listed(blueprint).await;
        self.run(
            blueprint,
            run,
            "grep -q kept $HOME/note && grep -q kept note",
        )
        .await;
    }

    async fn a_removal_can_be_repeated(&self, blueprint: &Blueprint) {
        self.engine.stop(&blueprint.name).await.unwrap();
        for _ in 0..2 {
            self.engine.remove(&blueprint.name).await.unwrap();
            self.is_listed_as(blueprint, None).await;
        }
    }

    async fn an_unknown_container_is_no_failure(&self) {
        let unknown =
            ContainerName(format!("berth-nobody-00000000-{}", self.context.install).into());
        self.engine.stop(&unknown).await.unwrap();
        self.engine.remove(&unknown).await.unwrap();
        assert_ne!(self.engine.post_mortem(&unknown).await.unwrap(), "");
    }

    async fn its_volumes_are_listed_and_removed(&self) {
        let listed = self.engine.list_volumes().await.unwrap();
        let made = self
            .kept
            .trees
            .iter()
            .filter(|tree| tree.place != Place::Folder);
        assert_eq!(listed.len(), made.count());
        for volume in listed {
            assert_eq!(
                self.kept.place(volume.holds().unwrap()),
                Some(&volume.place)
            );
            assert_eq!(volume.identity.as_ref(), Some(&self.kept.identity));
            assert_eq!(
                self.engine.is_ours(volume.name()).await.unwrap(),
                Some(true)
            );
            for _ in 0..2 {
                self.engine.remove_volume(volume.name()).await.unwrap();
                assert_eq!(self.engine.is_ours(volume.name()).await.unwrap(), None);
            }
        }
    }
}
