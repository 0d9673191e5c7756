//! `berth doctor`. It needs no daemon, since it is most wanted when that does not work.

use std::{collections::BTreeMap, fs, os::unix::fs::MetadataExt, path::Path, time::Duration};

use anyhow::Result;
use berth_specs::*;
use clap::Args;
use rustix::process::geteuid;
use serde::Serialize;
use serde_json::Value;

use super::output;
use crate::{
    engine::{
        examine_cluster,
        local::{self as engine, Client, Direct},
    },
    images::{Hasher, Recipe},
    layout::Layout,
    storage::{disk, markers},
    store::Offline,
    util::human_size,
    wire::Items,
};

/// How long the daemon and the engine get to answer.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Ok,
    Warn,
    Fail,
}

#[derive(Debug, Serialize)]
struct Finding {
    check: &'static str,
    verdict: Verdict,
    message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    fix: Option<String>,
}

fn ok(check: &'static str, message: impl Into<String>) -> Finding {
    Finding { check, verdict: Verdict::Ok, message: message.into(), fix: None }
}

fn warn(check: &'static str, message: impl Into<String>, fix: impl Into<String>) -> Finding {
    let fix = Some(fix.into().replace(". Run: berth doctor", "")).filter(|fix| !fix.is_empty());
    Finding { verdict: Verdict::Warn, fix, ..ok(check, message) }
}

fn fail(check: &'static str, message: impl Into<String>, fix: impl Into<String>) -> Finding {
    Finding { verdict: Verdict::Fail, ..warn(check, message, fix) }
}

fn refused(check: &'static str, Refusal { message, remedy, .. }: Refusal) -> Finding {
    fail(check, message, remedy.unwrap_or_default())
}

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
                format!("state in {}, workspaces in {}", layout.state.display(), layout.workspaces.display()),
            ),
            Err(error) => {
                let fix = match layout.state.join(markers::JOURNAL).exists() {
                    true => "Run: berth storage move --resume",
                    false => "Correct BERTH_DIR, BERTH_DB or BERTH_WORKSPACE_DIR",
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
            findings.extend(
                engine.as_ref().map_or_else(
                    |refusal| vec![refused("engine", refusal.clone())],
                    |it| of_engine(&it.client),
                ),
            );
            if client.map_or(!geteuid().is_root() && !engine::is_in_a_pod(), |client| client.info.rootless) {
                findings.extend(of_account(Path::new("/"), geteuid().as_raw(), wants_cgroups(&catalog)));
            } else if layout.home.join(".config/systemd/user/berth.service").exists() {
                findings.push(lingering(Path::new("/"), &account_name(Path::new("/"), geteuid().as_raw())));
            }
            if let Some(client) = client {
                findings.extend(of_images(client, &catalog, &layout).await);
                storage = Some(client.host.storage.clone());
            }
        }
        findings.extend(disk::of_install(&layout, storage.as_deref()).into_iter().map(|disk| {
            let message = format!("{} free for {}", human_size(disk.free), disk.holds.join(", "));
            match disk.free < catalog.policy().min_free_disk.0 {
                true => fail(
                    "disk",
                    message + ", below minFreeDisk",
                    "Run: berth storage usage, then berth storage prune or purge",
                ),
                false => ok("disk", message),
            }
        }));

        let rows = |Finding { check, verdict, message, fix }: &Finding| {
            let first = vec![
                format!("{verdict:?}").to_lowercase(),
                check.to_string(),
                printable(&message.replace('\n', " ")).into_owned(),
            ];
            [first]
                .into_iter()
                .chain(fix.as_ref().map(|fix| vec![String::new(), String::new(), format!("fix: {fix}")]))
        };
        self.form.print(&serde_json::json!({"items": findings}), || {
            output::columns(findings.iter().flat_map(rows))
        })?;
        Ok(u8::from(findings.iter().any(|finding| finding.verdict == Verdict::Fail)))
    }
}

async fn of_daemon(layout: &Layout) -> Vec<Finding> {
    if tokio::net::UnixStream::connect(layout.socket()).await.is_err() {
        return vec![warn("daemon", "not running", "Run: berth serve")];
    }
    let listening = format!("listening on {}", layout.socket().display());
    match tokio::time::timeout(PATIENCE, blocked()).await {
        Ok(blocked) => [ok("daemon", listening)].into_iter().chain(blocked.unwrap_or_default()).collect(),
        Err(_) => {
            let message = format!("{listening}, but silent for {}", Span(PATIENCE));
            vec![fail("daemon", message, "Restart it. Runs that are going outlast that")]
        }
    }
}

/// What a running daemon knows to keep conversations from work: one example of each reason.
async fn blocked() -> Result<Vec<Finding>> {
    let (mut findings, client) = (BTreeMap::new(), super::client::Client::new()?);
    let Items::<Value> { items } = client.get("conversations?fieldSelector=status.phase%3DBlocked").await?;
    for conversation in items {
        let ready: Condition = serde_json::from_value(conversation["status"]["conditions"][0].clone())?;
        let message = format!(
            "{} is blocked: {}",
            conversation["metadata"]["name"].as_str().unwrap_or_default(),
            ready.message
        );
        findings.entry(ready.reason).or_insert(warn(
            "conversations",
            message,
            ready.remedy.unwrap_or_default(),
        ));
    }
    Ok(findings.into_values().collect())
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
            Some(fail("permissions", format!("{shown} cannot be written"), format!("Run: chmod u+w {shown}")))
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
    let paths = [(&*layout.state, true), (&layout.database, true), (&layout.workspaces, false)];
    let faults: Vec<Finding> = paths.into_iter().filter_map(check).chain(no_exec).collect();
    if faults.is_empty() {
        vec![ok("permissions", "Berth's state is private to this account")]
    } else {
        faults
    }
}

fn answers(EngineInfo { name, version, socket, .. }: &EngineInfo) -> Finding {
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
            "vfs" => warn(
                "storage driver",
                "vfs copies the whole image for each container",
                "Set driver = \"overlay\" in storage.conf. That starts from empty storage, so run berth backup first",
            ),
            _ => ok("storage driver", driver),
        },
    ];
    // Podman then accepts limits and ignores them, whatever systemd has delegated.
    let has_no_session =
        client.info.rootless && client.host.cgroup_version == "2" && client.host.cgroup_driver != "systemd";
    findings.extend(has_no_session.then(|| {
        let fix = "Install dbus-user-session, run `sudo loginctl enable-linger $USER`, and log in again";
        warn("cgroups", "Podman does not use systemd's cgroups, so memory and CPU limits refuse work", fix)
    }));
    findings
}

/// Whether any conversation has a limit that only a cgroup can enforce.
fn wants_cgroups(catalog: &Catalog) -> bool {
    let mut all =
        catalog.of_kind(Kind::Conversation).filter_map(|record| catalog.settings(&record.metadata.name));
    all.any(|settings| settings.limits.memory.is_some() || settings.limits.cpus.is_some())
}

fn column(line: &str, index: usize) -> String {
    line.split(':').nth(index).unwrap_or_default().to_owned()
}

fn account_name(root: &Path, uid: u32) -> String {
    let passwd = fs::read_to_string(root.join("etc/passwd")).unwrap_or_default();
    let name = passwd.lines().find(|line| column(line, 2) == uid.to_string()).map(|line| column(line, 0));
    name.or_else(|| std::env::var("USER").ok()).unwrap_or_else(|| uid.to_string())
}

fn lingering(root: &Path, name: &str) -> Finding {
    match (root.join("run/systemd/system").exists(), root.join("var/lib/systemd/linger").join(name).exists())
    {
        (false, _) => ok("lingering", "not needed without systemd"),
        (true, true) => ok("lingering", "on"),
        (true, false) => warn(
            "lingering",
            "the daemon, and rootless containers with their runs, end when this account logs out",
            format!("Run: sudo loginctl enable-linger {name}"),
        ),
    }
}

/// What rootless Podman needs of an account, on the system whose files lie under `root`.
fn of_account(root: &Path, uid: u32, wants_cgroups: bool) -> Vec<Finding> {
    let read = |path: &str| fs::read_to_string(root.join(path)).unwrap_or_default();
    let name = account_name(root, uid);
    let has_range =
        |file| read(file).lines().any(|line| [name.clone(), uid.to_string()].contains(&column(line, 0)));
    let is_off = |switch| read(switch).trim() == "0";
    let controllers =
        read(&format!("sys/fs/cgroup/user.slice/user-{uid}.slice/user@{uid}.service/cgroup.controllers"));
    let lacking: Vec<&str> = ["cpu", "memory", "pids"]
        .into_iter()
        .filter(|wanted| !controllers.split_whitespace().any(|it| it == *wanted))
        .collect();
    let severity = if wants_cgroups { fail } else { warn };
    vec![
        if is_off("proc/sys/user/max_user_namespaces") || is_off("proc/sys/kernel/unprivileged_userns_clone")
        {
            fail(
                "user namespaces",
                "they are switched off",
                "Run: sudo sysctl user.max_user_namespaces=15000 kernel.unprivileged_userns_clone=1",
            )
        } else if !["usr/bin/newuidmap", "bin/newuidmap"].iter().any(|path| root.join(path).exists()) {
            fail("user namespaces", "newuidmap is missing", "Run: sudo apt-get install uidmap")
        } else {
            ok("user namespaces", "available")
        },
        match has_range("etc/subuid") && has_range("etc/subgid") {
            true => ok("subuids", format!("{name} has a range")),
            false => fail(
                "subuids",
                format!("{name} has no range in /etc/subuid and /etc/subgid"),
                format!(
                    "Run: sudo usermod --add-subuids 200000-265535 --add-subgids 200000-265535 {name} && podman system migrate"
                ),
            ),
        },
        lingering(root, &name),
        if !root.join("sys/fs/cgroup/cgroup.controllers").exists() {
            severity(
                "cgroups",
                "on cgroup v1, rootless Podman cannot limit memory or CPUs, so those limits refuse work"
                    .to_owned(),
                "Boot with systemd.unified_cgroup_hierarchy=1",
            )
        } else if lacking.is_empty() {
            ok("cgroups", "cpu, memory and pids are delegated")
        } else {
            let fix = "Put `[Service]` and `Delegate=cpu memory pids` in /etc/systemd/system/user@.service.d/delegate.conf, and reboot";
            severity(
                "cgroups",
                format!("not delegated: {}; such limits refuse work", lacking.join(", ")),
                fix,
            )
        },
    ]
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

#[cfg(test)]
mod tests {
    use super::*;

    const DELEGATED: &str = "sys/fs/cgroup/user.slice/user-1000.slice/user@1000.service/cgroup.controllers";
    const HEALTHY: [(&str, &str); 8] = [
        ("etc/passwd", "root:x:0:0::/root:/bin/sh\nbot:x:1000:1000::/home/bot:/bin/sh\n"),
        ("etc/subuid", "bot:100000:65536\n"),
        ("etc/subgid", "1000:100000:65536\n"),
        ("usr/bin/newuidmap", ""),
        ("run/systemd/system", ""),
        ("var/lib/systemd/linger/bot", ""),
        ("sys/fs/cgroup/cgroup.controllers", "cpuset cpu io memory pids\n"),
        (DELEGATED, "cpu memory pids\n"),
    ];

    /// The findings that are not in order, on a healthy systemd host with one file changed or removed.
    fn faults(file: &str, content: Option<&str>) -> String {
        let root = tempfile::tempdir().unwrap();
        for (file, content) in
            HEALTHY.into_iter().filter(|(other, _)| *other != file).chain(content.map(|it| (file, it)))
        {
            fs::create_dir_all(root.path().join(file).parent().unwrap()).unwrap();
            fs::write(root.path().join(file), content).unwrap();
        }
        let faults =
            of_account(root.path(), 1000, false).into_iter().filter(|finding| finding.verdict != Verdict::Ok);
        faults
            .map(|it| format!("{:?} {}: {}. {}", it.verdict, it.check, it.message, it.fix.unwrap()))
            .collect()
    }

    #[test]
    fn each_fault_of_a_rootless_account_is_found_with_its_fix() {
        assert_eq!(faults("", None), "");
        let cases = [
            ("etc/subuid", Some("robot:100000:65536\n"), "usermod --add-subuids"),
            ("usr/bin/newuidmap", None, "install uidmap"),
            ("proc/sys/user/max_user_namespaces", Some("0\n"), "sysctl"),
            ("var/lib/systemd/linger/bot", None, "enable-linger bot"),
            (DELEGATED, Some("cpuset memory pids\n"), "not delegated: cpu;"),
            ("sys/fs/cgroup/cgroup.controllers", None, "cgroup v1"),
        ];
        for (file, content, expected) in cases {
            assert!(faults(file, content).contains(expected), "{file}: {}", faults(file, content));
        }
    }
}
