//! `berth doctor`. It needs no daemon, since it is most wanted when that does not work.

mod account;
mod finding;

use std::{collections::BTreeMap, fs, os::unix::fs::MetadataExt, path::Path, time::Duration};

use anyhow::Result;
use berth_client::api::Items;
use berth_host::{files::human_size, layout::Layout};
use berth_specs::{Catalog, Condition, EngineInfo, ImageRef, Kind, Span, Truth, printable};
use clap::Args;
use rustix::process::geteuid;
use serde_json::Value;

use self::{
    account::{lingering, of_account},
    finding::{Finding, Verdict, fail, ok, refused, warn},
};
use super::output;
use crate::{
    data::{HOMES_MOVED, disk, markers},
    engine::{
        examine_cluster,
        local::{self as engine, Client, Direct},
    },
    images::{Hasher, Recipe},
    state::Offline,
};

/// How long the daemon and the engine get to answer.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Args)]
pub struct Doctor {
    #[command(flatten)]
    form: output::Form,
}

impl Doctor {
    pub async fn run(self) -> Result<u8> {
        let layout = Layout::from_env()?;
        let stored = markers::check(&layout).and_then(|()| Offline::read(&layout));
        let mut findings = vec![match &stored {
            Ok(_) => ok(
                "paths",
                format!(
                    "state in {}, HOMEs in {}, workspaces in {}",
                    layout.state.display(),
                    layout.homes.display(),
                    layout.workspaces.display()
                ),
            ),
            Err(error) => {
                let fix = match layout.state.join(markers::JOURNAL).exists() {
                    true => "Run: berth storage move --resume",
                    false => {
                        "Correct BERTH_DIR, BERTH_DB, BERTH_HOMES_DIR or BERTH_WORKSPACE_DIR, or do as the message says"
                    }
                };
                fail("paths", format!("{error:#}"), fix)
            }
        }];
        let Offline { catalog, facts, .. } = stored.unwrap_or_default();
        findings.extend(of_daemon(&layout).await);
        findings.extend(permissions(&layout));

        let mut storage = None;
        if catalog.policy().is_on_cluster() {
            findings.push(
                examine_cluster()
                    .await
                    .map_or_else(|refusal| refused("engine", refusal), |info| answers(&info)),
            );
        } else {
            let engine = Direct::connect(&layout, catalog.policy().engine, &facts, PATIENCE).await;
            let client = engine.as_ref().ok().map(|engine| &engine.client);
            findings.extend(engine.as_ref().map_or_else(
                |refusal| vec![refused("engine", refusal.clone())],
                |it| of_engine(&it.client),
            ));
            if client.map_or(!geteuid().is_root() && !engine::is_in_a_pod(), |client| {
                client.info.rootless
            }) {
                findings.extend(of_account(
                    Path::new("/"),
                    geteuid().as_raw(),
                    wants_cgroups(&catalog),
                ));
            } else if layout
                .home
                .join(".config/systemd/user/berth.service")
                .exists()
            {
                findings.push(lingering(Path::new("/"), geteuid().as_raw()));
            }
            if let Some(client) = client {
                findings.extend(of_images(client, &catalog, &layout).await);
                storage = Some(client.host.storage.clone());
            }
        }
        findings.extend(
            disk::of_install(&layout, storage.as_deref())
                .into_iter()
                .map(|disk| {
                    let message = format!(
                        "{} free for {}",
                        human_size(disk.free),
                        disk.holds.join(", ")
                    );
                    match disk.free < catalog.policy().min_free_disk.0 {
                        true => fail(
                            "disk",
                            message + ", below minFreeDisk",
                            "Run: berth storage usage, then berth storage prune or purge",
                        ),
                        false => ok("disk", message),
                    }
                }),
        );

        let rows = |Finding {
                        check,
                        verdict,
                        message,
                        fix,
                    }: &Finding| {
            let first = vec![
                format!("{verdict:?}").to_lowercase(),
                check.to_string(),
                printable(&message.replace('\n', " ")).into_owned(),
            ];
            [first].into_iter().chain(
                fix.as_ref()
                    .map(|fix| vec![String::new(), String::new(), format!("fix: {fix}")]),
            )
        };
        self.form
            .print(&serde_json::json!({"items": findings}), || {
                output::columns(findings.iter().flat_map(rows))
            })?;
        Ok(u8::from(
            findings
                .iter()
                .any(|finding| finding.verdict == Verdict::Fail),
        ))
    }
}

async fn of_daemon(layout: &Layout) -> Vec<Finding> {
    if tokio::net::UnixStream::connect(layout.socket())
        .await
        .is_err()
    {
        return vec![warn("daemon", "not running", "Run: berth serve")];
    }
    let listening = format!("listening on {}", layout.socket().display());
    match tokio::time::timeout(PATIENCE, blocked()).await {
        Ok(blocked) => [ok("daemon", listening)]
            .into_iter()
            .chain(blocked.unwrap_or_default())
            .collect(),
        Err(_) => {
            let message = format!("{listening}, but silent for {}", Span(PATIENCE));
            vec![fail(
                "daemon",
                message,
                "Restart it. Runs that are going outlast that",
            )]
        }
    }
}

/// What a running daemon knows to keep conversations from work: one example of each reason.
async fn blocked() -> Result<Vec<Finding>> {
    let (mut findings, client) = (BTreeMap::new(), super::client::local_client()?);
    let Items::<Value> { items } = client
        .get("conversations?fieldSelector=status.phase%3DBlocked")
        .await?;
    for conversation in items {
        let ready: Condition =
            serde_json::from_value(conversation["status"]["conditions"][0].clone())?;
        let message = format!(
            "{} is blocked: {}",
            conversation["metadata"]["name"]
                .as_str()
                .unwrap_or_default(),
            ready.message
        );
        findings.entry(ready.reason).or_insert(warn(
            "conversations",
            message,
            ready.remedy.unwrap_or_default(),
        ));
    }
    let runtime: Value = client.get("runtimes/default").await?;
    let conditions: Vec<Condition> =
        serde_json::from_value(runtime["status"]["conditions"].clone())?;
    let moving = conditions
        .into_iter()
        .find(|it| it.r#type == HOMES_MOVED && it.status == Truth::False);
    let moving = moving.map(|it| {
        warn(
            "homes",
            it.message,
            it.remedy
                .unwrap_or_else(|| "Nothing: it goes on by itself".into()),
        )
    });
    Ok(findings.into_values().chain(moving).collect())
}

fn permissions(layout: &Layout) -> Vec<Finding> {
    let check = |(path, is_private): (&Path, bool)| {
        let (found, shown) = (fs::metadata(path).ok()?, path.display());
        if found.uid() != geteuid().as_raw() && is_private {
            Some(fail(
                "permissions",
                format!("{shown} belongs to uid {}", found.uid()),
                "Run Berth under that account, or chown it",
            ))
        } else if rustix::fs::access(path, rustix::fs::Access::WRITE_OK).is_err() {
            Some(fail(
                "permissions",
                format!("{shown} cannot be written"),
                format!("Run: chmod u+w {shown}"),
            ))
        } else {
            (is_private && found.mode() & 0o077 != 0).then(|| {
                fail(
                    "permissions",
                    format!("{shown} is open to other accounts"),
                    format!("Run: chmod go= {shown}"),
                )
            })
        }
    };
    let no_exec = rustix::fs::statvfs(&layout.state)
        .is_ok_and(|disk| disk.f_flag.contains(rustix::fs::StatVfsMountFlags::NOEXEC));
    let no_exec = no_exec.then(|| {
        fail(
            "permissions",
            "BERTH_DIR is mounted noexec, so containers cannot start",
            "Run: berth storage move --state DIR",
        )
    });
    let paths = [
        (&*layout.state, true),
        (&layout.database, true),
        (&layout.homes, true),
        (&layout.workspaces, false),
    ];
    let faults: Vec<Finding> = paths.into_iter().filter_map(check).chain(no_exec).collect();
    if faults.is_empty() {
        vec![ok(
            "permissions",
            "Berth's state is private to this account",
        )]
    } else {
        faults
    }
}

fn answers(
    EngineInfo {
        name,
        version,
        socket,
        ..
    }: &EngineInfo,
) -> Finding {
    ok("engine", format!("{name} {version} at {socket}"))
}

fn of_engine(client: &Client) -> Vec<Finding> {
    let driver = &client.host.storage_driver;
    let mut findings = vec![
        answers(&client.info),
        match client.info.rootless {
            true => ok("rootless", "the engine runs without root"),
            false => warn(
                "rootless",
                "the engine runs as root, so whoever escapes a container may gain root",
                "Use Podman under an ordinary account",
            ),
        },
        match driver.as_str() {
            "vfs" if !client.is_podman() => warn(
                "storage driver",
                "vfs copies the whole image for each container",
                "Run berth backup, give Docker the storage driver overlay2, then run berth restore and berth image build",
            ),
            "vfs" => warn(
                "storage driver",
                "vfs copies the whole image for each container",
                "Run berth backup, then podman system reset, which deletes ALL of this account's images, containers and volumes. Set driver = \"overlay\" in storage.conf, then run berth restore and berth image build",
            ),
            _ => ok("storage driver", driver),
        },
    ];
    // Podman then accepts limits and ignores them, whatever systemd has delegated.
    let has_no_session = client.info.rootless
        && client.host.cgroup_version == "2"
        && client.host.cgroup_driver != "systemd";
    findings.extend(has_no_session.then(|| {
        let fix =
            "Install dbus-user-session, run `sudo loginctl enable-linger $USER`, and log in again";
        warn(
            "cgroups",
            "Podman does not use systemd's cgroups, so memory and CPU limits refuse work",
            fix,
        )
    }));
    findings
}

/// Whether any conversation has a limit that only a cgroup can enforce.
fn wants_cgroups(catalog: &Catalog) -> bool {
    let mut all = catalog
        .of_kind(Kind::Conversation)
        .filter_map(|record| catalog.settings(&record.metadata.name));
    all.any(|settings| settings.limits.memory.is_some() || settings.limits.cpus.is_some())
}

async fn of_images(client: &Client, catalog: &Catalog, layout: &Layout) -> Vec<Finding> {
    let mut references = catalog.image_references();
    references.extend((catalog.iter().next().is_none()).then(ImageRef::built_in));
    let mut findings = Vec::new();
    for reference in references {
        let found = match Recipe::find(catalog, &reference)
            .map(|recipe| Hasher::default().inputs(&recipe, catalog, &layout.home))
        {
            Some(Ok(inputs)) => engine::built(client, &inputs).await,
            Some(Err(refusal)) => Err(refusal),
            None => engine::present(client, &reference).await,
        };
        findings.push(found.map_or_else(
            |refusal| refused("image", refusal),
            |_| ok("image", format!("{reference} is current")),
        ));
    }
    findings
}
