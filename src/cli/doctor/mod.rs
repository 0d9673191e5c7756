//! `berth doctor`. It needs no daemon, since it is most wanted when that does not work.

mod account;
mod daemon;
mod paths;

use std::{path::Path, time::Duration};

use anyhow::Result;
use berth_engines::{
    Account, examine,
    finding::{Finding, Verdict},
};
use berth_host::layout::Layout;
use berth_specs::{Catalog, Kind, printable};
use clap::Args;
use rustix::process::geteuid;

use super::output;
use crate::{
    data::{markers, provisioner::last_engine},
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
        let findings = check_everything(&Layout::from_env()?).await;
        self.form
            .print(&serde_json::json!({"items": findings}), || table(&findings))?;
        let has_failed = findings.iter().any(|it| it.verdict == Verdict::Fail);
        Ok(u8::from(has_failed))
    }
}

async fn check_everything(layout: &Layout) -> Vec<Finding> {
    let stored = markers::check(layout).and_then(|()| Offline::read(layout));
    let mut findings = vec![paths::of_install(layout, stored.as_ref().err())];
    let knows_records = stored.is_ok();
    let Offline { catalog, facts } = stored.unwrap_or_default();
    let has_volumes = Offline::has_homes_in_volumes(layout).unwrap_or(false);

    findings.extend(daemon::check(layout).await);
    if has_volumes {
        findings.push(daemon::of_unmoved_homes().await);
    }
    findings.extend(paths::permissions(layout));
    let last = last_engine(&facts);
    let examination = examine(layout, &catalog, last, has_volumes, ANSWER_TIMEOUT).await;
    findings.extend(examination.engine);
    findings.extend(of_account(examination.account, layout, &catalog));
    if knows_records {
        findings.extend(examination.images);
    }
    let least = catalog.policy().min_free_disk.0;
    findings.extend(paths::free_space(
        layout,
        examination.storage.as_deref(),
        least,
    ));
    findings
}

fn of_account(needs: Account, layout: &Layout, catalog: &Catalog) -> Vec<Finding> {
    let (root, uid) = (Path::new("/"), geteuid().as_raw());
    let user_service = layout.home.join(".config/systemd/user/berth.service");
    match needs {
        Account::Rootless => account::of_account(root, uid, wants_cgroups(catalog)),
        Account::Access if user_service.exists() => vec![account::lingering(root, uid)],
        Account::Access | Account::Nothing => Vec::new(),
    }
}

/// Whether any conversation has a limit that only a cgroup can enforce.
fn wants_cgroups(catalog: &Catalog) -> bool {
    let mut all = catalog
        .of_kind(Kind::Conversation)
        .filter_map(|record| catalog.settings(&record.metadata.name));
    all.any(|settings| settings.limits.memory.is_some() || settings.limits.cpus.is_some())
}

/// A row for each finding, and one below it for its fix.
fn table(findings: &[Finding]) -> String {
    let mut rows = Vec::new();
    for finding in findings {
        rows.push(vec![
            format!("{:?}", finding.verdict).to_lowercase(),
            finding.check.to_string(),
            printable(&finding.message.replace('\n', " ")).into_owned(),
        ]);
        if let Some(fix) = &finding.fix {
            rows.push(vec![String::new(), String::new(), format!("fix: {fix}")]);
        }
    }
    output::columns(rows)
}
