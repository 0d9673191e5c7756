//! An engine for tests that have no root and no container engine.
//!
//! A container here is a real supervisor in an ordinary process, with the conversation's real HOME and workspace.
//! Nothing is isolated, no limit is enforced, and Berth's own folders under `/.berth` are missing.

mod host;

use std::{
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
};

use async_trait::async_trait;
use berth_controllers::{Blueprint, ContainerName, EngineState, Halted, ImageId, Listed};
use berth_host::{blocking, files::storage_failed};
use berth_specs::{
    Catalog, EngineChoice, EngineInfo, ImageRef, Name, Reason, Refusal, Role, Settings,
};
use berth_supervisor::{protocol::Ticket, supervisor};
use serde_json::json;

pub use self::host::FakeHost;
use crate::{
    Changed, Containers, Context, Holds, Images, Kept, Presence, User, Volumes, container,
    mounts::Policy,
};

/// One daemon's connection to a [`FakeHost`].
pub struct Fake {
    pub(crate) context: Context,
    pub(crate) host: Arc<FakeHost>,
}

fn mount_policy<'a>(context: &'a Context, catalog: &'a Catalog) -> Policy<'a> {
    Policy {
        layout: &context.layout,
        catalog,
        engine_socket: Path::new(""),
        engine_storage: Path::new(""),
    }
}

fn design_one(
    context: &Context,
    settings: Arc<Settings>,
    image: &ImageId,
    role: Role,
    kept: &Kept,
) -> Result<Blueprint, Refusal> {
    let spec = settings.container_spec(role);
    let folders = mount_policy(context, &context.catalog()).check(&spec, kept)?;
    let mounts = folders.shared().chain(folders.home.folder());
    let mounts: Vec<_> = mounts
        .map(|mount| (mount.source(), mount.target(), mount.identity()))
        .collect();
    let request = json!({"image": image, "mounts": mounts});
    let fingerprint = container::fingerprint(&request, &spec, image, &[]);
    Ok(Blueprint {
        name: ContainerName::new(&settings.name, &fingerprint, &context.install),
        access: Arc::new(container::access(
            &settings,
            image,
            role,
            User::current(),
            Vec::new(),
        )),
        workspace: folders.workspace.target().to_owned(),
        mount_inodes: folders.mount_inodes,
        role,
        fingerprint,
        settings,
    })
}

#[async_trait]
impl Containers for Fake {
    async fn info(&self) -> Result<EngineInfo, Refusal> {
        self.host.must_answer()?;
        Ok(EngineInfo {
            name: EngineChoice::Podman,
            version: "fake".into(),
            socket: String::new(),
            rootless: true,
        })
    }

    async fn list(&self) -> Result<Vec<Listed>, Refusal> {
        self.host.must_answer()?;
        Ok(self.host.containers())
    }

    async fn design(
        &self,
        settings: Arc<Settings>,
        image: ImageId,
        roles: &[Role],
        kept: &Arc<Kept>,
    ) -> Result<Vec<Blueprint>, Refusal> {
        self.host.must_answer()?;
        let (context, roles, kept) = (self.context.clone(), roles.to_vec(), kept.clone());
        blocking(move || {
            roles
                .into_iter()
                .map(|role| design_one(&context, settings.clone(), &image, role, &kept))
                .collect()
        })
        .await
    }

    /// The supervisor is this very program, which has to call [`berth_supervisor::main_if_asked`] as it starts.
    async fn start(
        &self,
        blueprint: &Blueprint,
        kept: &Arc<Kept>,
        _: &[Name],
    ) -> Result<(), Refusal> {
        self.host.must_answer()?;
        let Context {
            layout,
            supervisors,
            timeout,
            ..
        } = &self.context;
        // As a real engine does, it looks at the folders once more.
        let spec = blueprint.settings.container_spec(blueprint.role);
        mount_policy(&self.context, &self.context.catalog()).check(&spec, kept)?;
        let ticket = Ticket {
            on_host: true,
            ..Ticket::default()
        };
        let mut presence = supervisors
            .expect(&blueprint.name, ticket)
            .map_err(storage_failed)?;

        let mut command = Command::new(std::env::current_exe().map_err(storage_failed)?);
        command
            .arg(supervisor::COMMAND)
            .arg(layout.link(&blueprint.name))
            .env_clear();
        command.env(
            "HOME",
            layout.home_folder(&kept.folder, Holds::home_of(blueprint.role).word()),
        );
        command.env("PATH", "/usr/bin:/bin");
        let listed = Listed {
            name: blueprint.name.clone(),
            conversation: blueprint.settings.name.clone(),
            role: blueprint.role,
            fingerprint: blueprint.fingerprint.clone(),
            state: EngineState::Running,
        };
        self.host
            .start(listed, command)
            .map_err(|error| Refusal::new(Reason::StartFailed, error))?;

        let connected = presence.wait_for(|it| matches!(it, Presence::Connected(_)));
        match tokio::time::timeout(*timeout, connected).await {
            Ok(Ok(_)) => Ok(()),
            _ => Err(Refusal::new(
                Reason::StartFailed,
                "its supervisor never dialled in",
            )),
        }
    }

    async fn stop(&self, container: &ContainerName) -> Result<Halted, Refusal> {
        self.host.must_answer()?;
        self.context.supervisors.shut_down(container).await;
        self.host.kill(container);
        self.host.stopped(container).await;
        Ok(Halted::Kept)
    }

    /// Nothing pauses a container here.
    async fn unpause(&self, _: &ContainerName) -> Result<(), Refusal> {
        self.host.must_answer()
    }

    async fn remove(&self, container: &ContainerName) -> Result<(), Refusal> {
        self.host.must_answer()?;
        self.host.remove(container);
        self.context
            .supervisors
            .close(container)
            .map_err(storage_failed)
    }

    async fn post_mortem(&self, _: &ContainerName) -> Result<String, Refusal> {
        self.host.must_answer()?;
        Ok("it was killed from outside".into())
    }

    async fn read_events(&self, notify: &(dyn Fn(Changed) + Sync)) -> Result<(), Refusal> {
        let mut events = self.host.events();
        while let Ok(changed) = events.recv().await {
            self.host.must_answer()?;
            notify(changed);
        }
        Ok(())
    }
}

#[async_trait]
impl Images for Fake {
    async fn resolve(&self, reference: &ImageRef) -> Result<ImageId, Refusal> {
        self.host.must_answer()?;
        self.host.image(reference).ok_or_else(|| {
            Refusal::new(
                Reason::ImageMissing,
                format!("image {reference} is missing"),
            )
        })
    }

    async fn pull(&self, _: &ImageRef) -> Result<ImageId, Refusal> {
        Err(Refusal::new(
            Reason::Unsupported,
            "Berth pulls only on Kubernetes",
        ))
    }
}

impl Volumes for Fake {
    fn checked_workspace(&self, kept: &Kept) -> Result<PathBuf, Refusal> {
        mount_policy(&self.context, &self.context.catalog()).workspace_of(kept)
    }
}
