//! Starts a supervisor on the host, for one run of a sudo thread.

use std::{collections::BTreeMap, process::Stdio, sync::Arc, time::Duration};

use berth_controllers::ContainerName;
use berth_host::{
    blocking,
    files::{private_folder, storage_failed},
};
use berth_specs::{Access, Admin, Audited, Grant, Name, Place, Reason, Refusal, Run};
use berth_supervisor::{protocol::Ticket, supervisor};
use tokio::{process::Command, time::timeout};

use super::{context::Context, site::Site};

/// All that a host run gets of the daemon's environment.
const HOST_VARIABLES: [&str; 7] = [
    "PATH",
    "USER",
    "LOGNAME",
    "SHELL",
    "LANG",
    "TZ",
    "XDG_RUNTIME_DIR",
];
const START_TIMEOUT: Duration = Duration::from_secs(30);

/// This is the only way to the host, and it takes an [`Admin`].
///
/// A member could have planted hooks in the workspace or the spec's variables, so the run gets neither.
pub async fn site(
    context: &Context,
    admin: Admin<'_>,
    run: &Run,
    thread: &Name,
) -> Result<Site, Refusal> {
    let Context { layout, store, .. } = context;
    let name = &run.metadata.name;
    let words: Vec<&str> = run.spec.command.iter().map(|word| &**word).collect();
    let entry = Audited {
        sender: Some(admin.sender().clone()),
        ..Audited::of(run, "HostRun", format!("run/{name}: {}", words.join(" ")))
    };
    store.audit.add(entry).await?;

    let directory = layout.thread(thread);
    let artifacts = layout.artifacts(&store.kept.folder_of(&run.spec.conversation), None);
    for folder in [directory.clone(), artifacts.clone()] {
        blocking(move || private_folder(&folder))
            .await
            .map_err(storage_failed)?;
    }
    let supervisor = ContainerName::on_host(name);
    start_supervisor(context, &supervisor).await?;
    Ok(Site {
        supervisor,
        access: Arc::new(access()),
        env_digest: String::new(),
        directory,
        artifacts,
        env: BTreeMap::new(),
        secrets: Vec::new(),
        needs_authority: false,
        routes: Default::default(),
    })
}

/// A supervisor on the host exits once its folder has gone and its run has ended.
pub fn dismiss(context: &Context, supervisor: &ContainerName) {
    context.links.close(supervisor).ok();
}

async fn start_supervisor(context: &Context, name: &ContainerName) -> Result<(), Refusal> {
    let ticket = Ticket {
        on_host: true,
        ..Ticket::default()
    };
    context.links.expect(name, ticket).map_err(storage_failed)?;
    if let Ok(mut child) = supervisor_command(context, name).spawn() {
        tokio::spawn(async move { child.wait().await });
        if let Ok(Some(_)) = timeout(START_TIMEOUT, context.links.connected(name)).await {
            return Ok(());
        }
    }
    dismiss(context, name);
    Err(Refusal::new(
        Reason::StartFailed,
        "the supervisor did not start on the host",
    )
    .remedy("See that BERTH_DIR is not mounted noexec"))
}

fn supervisor_command(context: &Context, name: &ContainerName) -> Command {
    let layout = &context.layout;
    let program = context
        .supervisor
        .command(&layout.supervisor().to_string_lossy());
    let mut command = Command::new(&program[0]);
    command
        .args(&program[1..])
        .arg(supervisor::COMMAND)
        .arg(layout.link(name));
    command
        .current_dir("/")
        .env_clear()
        .env("HOME", &layout.home);
    for name in HOST_VARIABLES {
        if let Some(value) = std::env::var_os(name) {
            command.env(name, value);
        }
    }
    command
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    command
}

fn access() -> Access {
    let uid = rustix::process::geteuid();
    Access {
        runtime: Place::Host,
        user: std::env::var("USER").unwrap_or_else(|_| uid.to_string()),
        uid: uid.as_raw(),
        rootless: !uid.is_root(),
        host_home: Grant::ReadWrite,
        ..Access::default()
    }
}
