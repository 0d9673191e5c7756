//! Switches a thread between its container and the host, and carries the agents' history over.

use std::{
    fs::File,
    io::{self, BufReader, BufWriter, Seek},
    sync::Arc,
    time::Duration,
};

use anyhow::{anyhow, ensure};
use berth_controllers::not_an_admin;
use berth_engines::Abilities;
use berth_host::{blocking, files::private_folder, layout::Layout};
use berth_specs::{
    Audited, Claim, History, Name, PlatformId, Reason, Refusal, SUDO_PLATFORM, Sessions, Settings,
    Thread, ThreadStatus, Timestamp,
};
use berth_supervisor::{
    history::{MAX_SIZE, Side},
    tools::{AgentSessions, Tool},
};
use tokio::{io::AsyncWriteExt, time::timeout};
use tokio_util::io::ReaderStream;

use super::{
    runs::{Context, Launcher, Live, ToolOutput},
    threads::remember,
};
use crate::state::Body;

/// The thread is locked meanwhile, and a process in the container can hold the carry up.
const CARRY_TIMEOUT: Duration = Duration::from_secs(120);

/// A request to switch a thread.
pub struct Switch {
    pub thread: PlatformId,
    pub sudo: bool,
    pub claim: Claim,
    pub sessions: Sessions,
}

/// The switch holds even if the history cannot follow.
pub async fn switch(
    launcher: Launcher,
    settings: Settings,
    switch: Switch,
) -> Result<Thread, Refusal> {
    let Context { store, threads, .. } = &*launcher.0;
    let (_lock, mut thread) = threads.lock(&settings, &switch.thread).await;
    let entry = audit_entry(&settings, &switch);
    if let Err(refusal) = may_switch(&launcher.0, &settings, &switch.claim) {
        return Err(store.audit.add_refusal(entry, refusal).await);
    }
    let Switch {
        thread: id,
        sudo,
        claim,
        sessions,
    } = switch;
    if thread.status.sudo == sudo {
        return Ok(thread);
    }
    let parked = match parked_runs(&launcher.0, &settings, &id) {
        Ok(parked) => parked,
        Err(refusal) => return Err(store.audit.add_refusal(entry, refusal).await),
    };
    store.audit.add(entry).await?;
    // A parked run would wake up on the wrong side.
    for run in &parked {
        run.kill(None);
    }
    for run in &parked {
        run.ended().await;
    }

    remember(&mut thread, sessions);
    let fresh = |why: String| ThreadStatus {
        sudo,
        history: History::Fresh,
        reason: Some(why),
    };
    thread.status = fresh("the carry was interrupted".into());
    threads.save(&settings, thread.clone()).await?;
    let carried = timeout(CARRY_TIMEOUT, carry(&launcher, &settings, &thread, claim))
        .await
        .unwrap_or_else(|_| Err(anyhow!("the carry took too long")));
    thread.status = match carried {
        Ok(()) => ThreadStatus {
            sudo,
            history: History::Carried,
            reason: None,
        },
        Err(why) => fresh(why.to_string()),
    };
    store.history.put(Body::Thread(Arc::new(thread.clone())));
    store.history.flush().await?;
    Ok(thread)
}

fn audit_entry(settings: &Settings, switch: &Switch) -> Audited {
    Audited {
        time: Timestamp::now(),
        action: if switch.sudo { "SudoOn" } else { "SudoOff" }.into(),
        conversation: settings.name.clone(),
        by: switch.claim.by.clone(),
        detail: String::new(),
        thread: Some(switch.thread.clone()),
        sender: Some(switch.claim.sender.clone()),
        count: None,
    }
}

fn may_switch(context: &Context, settings: &Settings, claim: &Claim) -> Result<(), Refusal> {
    let policy = context.store.catalog().policy();
    if !Abilities::of(&policy).host_runs {
        return Err(Refusal::new(
            Reason::Unsupported,
            "`engine: kubernetes` cannot give sudo threads",
        ));
    }
    if &*settings.identity.platform != SUDO_PLATFORM {
        return Err(Refusal::new(
            Reason::Forbidden,
            "sudo is for Slack threads only",
        ));
    }
    if policy.sudoer(claim).is_none() {
        return Err(not_an_admin());
    }
    Ok(())
}

/// The thread's live runs. Fails unless all of them are parked.
fn parked_runs(
    context: &Context,
    settings: &Settings,
    thread: &PlatformId,
) -> Result<Vec<Arc<Live>>, Refusal> {
    let kept = context.store.kept.of(&settings.name, &settings.identity);
    let runs = context.runs.live_where(|run| {
        kept.goes_by(&run.spec.conversation) && run.spec.thread.as_ref() == Some(thread)
    });
    for run in runs.iter().map(|live| live.run()) {
        if run.status.parked.is_none() {
            let message = format!("run/{} is still going or queued", run.metadata.name);
            return Err(Refusal::new(Reason::Busy, message).remedy("Wait for it, or kill it"));
        }
    }
    Ok(runs)
}

/// Copies the history to the side that the thread is now on. A tool does the container's half.
async fn carry(
    launcher: &Launcher,
    settings: &Settings,
    thread: &Thread,
    claim: Claim,
) -> anyhow::Result<()> {
    let Sessions { claude, codex } = &thread.spec.sessions;
    ensure!(
        claude.is_some() || codex.is_some(),
        "no session is known for this thread"
    );
    let sessions = AgentSessions {
        claude: claude.as_deref().unwrap_or_default().to_owned(),
        codex: codex.as_deref().unwrap_or_default().to_owned(),
    };
    let (layout, name) = (&launcher.0.layout, &thread.metadata.name);
    let call = |tool| launcher.call(settings, &tool, Some(claim.sender), claim.by);
    let state = layout.state.clone();
    let mut archive = blocking(|| tempfile::tempfile_in(state)).await?;

    if thread.status.sudo {
        let export = call(Tool::ExportHistory(sessions.clone()))?;
        save(export.into_output(), &archive).await?;
        on_host(layout, name, sessions, |side| {
            archive.rewind()?;
            side.import(BufReader::new(archive))
        })
        .await?;
    } else {
        let import = call(Tool::ImportHistory(sessions.clone()))?;
        let archive = on_host(layout, name, sessions, |side| {
            side.export(BufWriter::new(&archive))?;
            archive.rewind()?;
            Ok(archive)
        })
        .await?;
        import
            .feed(ReaderStream::with_capacity(
                tokio::fs::File::from_std(archive),
                1 << 18,
            ))
            .await?;
    }
    Ok(())
}

async fn save(mut output: ToolOutput, to: &File) -> anyhow::Result<()> {
    let mut file = tokio::fs::File::from_std(to.try_clone()?);
    let mut size = 0;
    while let Some(bytes) = output.next().await? {
        size += bytes.len() as u64;
        ensure!(size <= MAX_SIZE, "the history is too large");
        file.write_all(&bytes).await?;
    }
    Ok(file.flush().await?)
}

/// Does the host's half of a carry, off the async thread.
async fn on_host<T: Send + 'static>(
    layout: &Layout,
    thread: &Name,
    sessions: AgentSessions,
    work: impl FnOnce(Side) -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let (home, folder) = (layout.home.clone(), layout.thread(thread));
    blocking(move || {
        private_folder(&folder)?;
        work(sessions.side(&home, &folder.canonicalize()?))
    })
    .await
}
