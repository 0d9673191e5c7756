//! `berth doctor`. It needs no daemon, since it is most wanted when that does not work.

mod account;

use std::{collections::BTreeMap, fs, os::unix::fs::MetadataExt, path::Path, time::Duration};

use anyhow::Result;
use berth_client::api::Items;
use berth_engines::{
    Account, examine,
    finding::{Finding, Verdict, fail, ok, warn},
};
use berth_host::{files::human_size, layout::Layout};
use berth_specs::{Catalog, Condition, Kind, Span, Truth, printable};
use clap::Args;
use rustix::process::geteuid;
use serde_json::Value;

use self::account::{lingering, of_account};
use super::output;
use crate::{
    data::{HOMES_MOVED, disk, markers, provisioner::last_engine},
    state::Offline,
};

/// How long the daemon and the engine get to answer.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);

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

        let examination = examine(&layout, &catalog, last_engine(&facts), ANSWER_TIMEOUT).await;
        findings.extend(examination.engine);
        let (root, uid) = (Path::new("/"), geteuid().as_raw());
        let is_a_user_service = layout
            .home
            .join(".config/systemd/user/berth.service")
            .exists();
        match examination.account {
            Account::Rootless => findings.extend(of_account(root, uid, wants_cgroups(&catalog))),
            Account::Access if is_a_user_service => findings.push(lingering(root, uid)),
            Account::Access | Account::Nothing => {}
        }
        findings.extend(examination.images);
        findings.extend(
            disk::of_install(&layout, examination.storage.as_deref())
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
    match tokio::time::timeout(ANSWER_TIMEOUT, blocked()).await {
        Ok(blocked) => [ok("daemon", listening)]
            .into_iter()
            .chain(blocked.unwrap_or_default())
            .collect(),
        Err(_) => {
            let message = format!("{listening}, but silent for {}", Span(ANSWER_TIMEOUT));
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

/// Whether any conversation has a limit that only a cgroup can enforce.
fn wants_cgroups(catalog: &Catalog) -> bool {
    let mut all = catalog
        .of_kind(Kind::Conversation)
        .filter_map(|record| catalog.settings(&record.metadata.name));
    all.any(|settings| settings.limits.memory.is_some() || settings.limits.cpus.is_some())
}
