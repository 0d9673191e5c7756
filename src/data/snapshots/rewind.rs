//! Brings a snapshot's files back, in place. Only what differs is written.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result};
use berth_client::api::{Rewound, SnapshotPart, TakenBack};
use berth_engines::{Holds, Kept};
use berth_specs::{
    Event, Key, Kind, Name, Principal, Reason, Refusal, Run, Severity, Timestamp, counted,
};
use berth_supervisor::files::Pass;
use tokio::{runtime::Handle, time::Instant};

use super::{Album, BEFORE_RESTORE, INTERRUPTED, Selection, compare::Plan, describe, top_of};
use crate::{
    data::{
        Storage,
        archive::Part,
        intents::Intent,
        pause::Pause,
        tree::{OpenTree, Trees},
    },
    repository::{Change, Index, Snapshot},
};

/// How long live work is waited for.
const WORK_TIMEOUT: Duration = Duration::from_secs(60);

pub enum Goal {
    Snapshot(String, Selection),
    /// The workspace as it was before this run, or before the last one that changed it.
    Undo(Option<Name>),
}

fn refuse<T>(reason: Reason, message: impl std::fmt::Display, remedy: &str) -> Result<T> {
    Err(Refusal::new(reason, message).remedy(remedy).into())
}

impl Storage {
    /// Without `confirm`, this only says what it would do.
    pub async fn rewind(
        self: &Arc<Self>,
        name: &Name,
        goal: Goal,
        who: Principal,
        confirm: bool,
    ) -> Result<Rewound, Refusal> {
        if confirm && let Some(kept) = self.conversation(name)? {
            self.wait_for_work(&kept, Instant::now() + WORK_TIMEOUT)
                .await?;
        }
        self.wait_for_automatic(name).await;
        let rewound = self
            .with_files(name, move |storage, kept| {
                // Files that are in the way can be replaced although the disk is nearly full.
                let mut album = storage.album(kept, storage.keep_free() / 4)?;
                let (mut trees, unopened) = storage.open_trees(kept, top_of);
                let pause = confirm.then(|| storage.stand_still(kept)).transpose()?;
                let (mut present, index) = storage.present(&album, &mut trees, confirm)?;
                present.details.lacks.extend(unopened);
                let (target, selection) = storage.resolve(&album, &index, &present, goal)?;
                must_fit(&index, &present, &target, &selection, &who)?;
                let plan = Plan::new(&index, &present, &target, &selection)?;
                let mut runs = storage.runs_since(kept, target.time());
                runs.retain(|_| !plan.0.is_empty() && !selection.is_partial());
                let mut rewound = Rewound {
                    snapshot: describe(&target),
                    runs,
                    changes: plan.changes(),
                    before: None,
                };
                if confirm && !plan.0.is_empty() {
                    storage.must_be_safe(kept, &index, &present, &plan)?;
                    let before = storage.save(
                        &mut album,
                        present,
                        BEFORE_RESTORE,
                        format!("before {} was restored", target.id()),
                    )?;
                    storage.carry_out(
                        &mut album,
                        &index,
                        &mut trees,
                        &plan,
                        [&before, &target],
                        selection,
                    )?;
                    let message = format!(
                        "{who} restored snapshot {}, which changed {}; {} has them as they were",
                        target.id(),
                        counted(rewound.changes.total, "file"),
                        before.id()
                    );
                    storage.store.history.record(Event::new(
                        Severity::Normal,
                        &Key::new(Kind::Conversation, &kept.name),
                        "SnapshotRestored",
                        message,
                    ));
                    rewound.before = Some(before.id());
                } else if confirm {
                    Handle::current().block_on(storage.set_intent(&kept.folder, None))?;
                }
                drop(pause);
                Ok(rewound)
            })
            .await?;
        if rewound.before.is_some() {
            // An undo of the next turn has to lead here, and not to before this restore.
            self.want_snapshot(name);
        }
        Ok(rewound)
    }

    async fn wait_for_work(&self, kept: &Kept, deadline: Instant) -> Result<(), Refusal> {
        while let Some(run) = self.working(kept).pop_first() {
            if let Ok(live) = self.runs.live(&run)
                && tokio::time::timeout_at(deadline, live.until(|run| run.status.parked.is_some()))
                    .await
                    .is_err()
            {
                let message = format!("run/{run} is still going, so nothing was changed");
                return Err(Refusal::new(Reason::Busy, message)
                    .remedy(format!("Wait for it, or run: berth kill {run}")));
            }
        }
        Ok(())
    }

    /// Waits until no run is going, and keeps new ones out. Parked runs and leftover processes are paused.
    fn stand_still(&self, kept: &Kept) -> Result<Pause> {
        let deadline = Instant::now() + WORK_TIMEOUT;
        Handle::current().block_on(async {
            loop {
                self.wait_for_work(kept, deadline).await?;
                let pause = self.pause(kept, "restore", Duration::ZERO).await;
                if let Some(trouble) = pause.trouble() {
                    return refuse(
                        Reason::Busy,
                        format_args!("it cannot be paused, so nothing was changed: {trouble}"),
                        "Try again",
                    );
                } else if self.working(kept).is_empty() {
                    return Ok(pause);
                }
            }
        })
    }

    /// A draft of the files as they are, and an index that has it.
    fn present(
        &self,
        album: &Album,
        trees: &mut Trees,
        is_paused: bool,
    ) -> Result<(Snapshot, Index)> {
        let (index, now, latest) = (
            album.repository.index()?,
            Timestamp::now(),
            album.all.last(),
        );
        let pass = if is_paused {
            Pass::Paused
        } else {
            self.live_pass(&album.kept, now.0)
        };
        let draft = self.draft(album, &index, latest, trees, pass, now)?;
        if latest.is_some_and(|latest| latest.has_the_files_of(&draft)) {
            return Ok((draft, index));
        }
        drop(index);
        Ok((draft, album.repository.index()?))
    }

    fn resolve(
        &self,
        album: &Album,
        index: &Index,
        present: &Snapshot,
        goal: Goal,
    ) -> Result<(Snapshot, Selection)> {
        let (kept, workspace) = (&album.kept, Selection::whole(Some(SnapshotPart::Workspace)));
        let mut newest_first = album
            .all
            .iter()
            .rev()
            .filter(|it| it.details.cause != INTERRUPTED);
        let is_automatic = self
            .store
            .catalog()
            .settings(&kept.name)
            .is_some_and(|it| it.snapshots.auto);
        let remedy = &if is_automatic {
            format!("Run: berth snapshot list {}", kept.name)
        } else {
            "Undo needs `snapshots: {auto: true}` in the spec".into()
        };
        match goal {
            Goal::Snapshot(id, selection) => Ok((album.find(&id)?.clone(), selection)),
            Goal::Undo(Some(name)) => {
                let run = self
                    .runs
                    .get(&name)
                    .filter(|run| kept.goes_by(&run.spec.conversation));
                let Some(started) = run.and_then(|run| run.status.started_at) else {
                    return refuse(
                        Reason::NotFound,
                        format_args!("{} has had no run {name}", kept.name),
                        "Run: berth get runs",
                    );
                };
                match newest_first.find(|it| it.time() <= started) {
                    Some(snapshot) => Ok((snapshot.clone(), workspace)),
                    None => refuse(
                        Reason::NotFound,
                        format_args!("no snapshot is from before run/{name}"),
                        remedy,
                    ),
                }
            }
            Goal::Undo(None) => {
                let last_run = self
                    .ended_runs(kept)
                    .last()
                    .and_then(|run| run.status.finished_at);
                for snapshot in newest_first {
                    let has_cause = snapshot.details.cause == BEFORE_RESTORE
                        || last_run > Some(snapshot.time());
                    if has_cause
                        && Plan::new(index, present, snapshot, &workspace)?
                            .changes()
                            .total
                            > 0
                    {
                        return Ok((snapshot.clone(), workspace));
                    }
                }
                refuse(
                    Reason::NotFound,
                    "there is nothing to undo: no run has changed the workspace since a snapshot",
                    remedy,
                )
            }
        }
    }

    /// Oldest first.
    fn ended_runs(&self, kept: &Kept) -> Vec<Arc<Run>> {
        let mut runs = self.runs.all();
        runs.retain(|run| kept.goes_by(&run.spec.conversation) && run.status.started_at.is_some());
        runs.sort_by_key(|run| run.status.finished_at.unwrap_or_else(Timestamp::now));
        // A parked run has had turns, and has not ended.
        let as_if_ended = |mut run: Arc<Run>| {
            if run.status.finished_at.is_none() {
                Arc::make_mut(&mut run).status.finished_at = Some(Timestamp::now());
            }
            run
        };
        runs.into_iter().map(as_if_ended).collect()
    }

    fn runs_since(&self, kept: &Kept, time: Timestamp) -> Vec<TakenBack> {
        let mut runs = self.ended_runs(kept);
        runs.retain(|run| run.status.finished_at > Some(time));
        let describe = |run: &Arc<Run>| TakenBack {
            name: run.metadata.name.clone(),
            sender: run.spec.sender.clone(),
            command: run.spec.command.clone(),
        };
        runs.iter().map(describe).collect()
    }

    /// All that can be found out before a file is touched.
    fn must_be_safe(
        &self,
        kept: &Kept,
        index: &Index,
        present: &Snapshot,
        plan: &Plan,
    ) -> Result<()> {
        if let Some(lack) = present.details.lacks.first() {
            let message = format!(
                "nothing was changed, since the present files cannot be saved first: {lack}"
            );
            return refuse(
                Reason::StorageFailed,
                message,
                "Mend or remove that, and try again",
            );
        }
        for (part, steps) in &plan.0 {
            if *part == Part::Home && kept.place(Holds::Home).is_none() {
                return refuse(
                    Reason::HomeMissing,
                    "it has no HOME to restore into",
                    "Wake it first",
                );
            }
            let added = steps.iter().filter(|step| step.change == Change::Added);
            let sizes = added
                .filter(|step| step.node.is_file())
                .map(|step| index.size(&step.node));
            if self.provisioner.abilities().host_folders {
                self.must_have_room(
                    &self.folder(kept, part.holds()),
                    sizes.sum::<Result<u64>>()?,
                )?;
            }
            index.verify(steps).context("nothing was changed")?;
        }
        Ok(())
    }

    /// If a write fails, the files are put back as they were.
    fn carry_out(
        &self,
        album: &mut Album,
        index: &Index,
        trees: &mut Trees,
        plan: &Plan,
        [before, target]: [&Snapshot; 2],
        selection: Selection,
    ) -> Result<()> {
        let kept = album.kept.clone();
        let intend = |snapshot: Option<&Snapshot>| {
            let intent = snapshot.map(|it| Intent::Restore {
                snapshot: it.id(),
                selection: selection.clone(),
            });
            Handle::current().block_on(self.set_intent(&kept.folder, intent))
        };
        intend(Some(target))?;
        if let Err(error) = self.write(&kept, index, trees, plan) {
            intend(Some(before))?;
            self.make_like(album, &before.id(), &selection)
                .with_context(|| format!("{error:#}, and its files cannot be put back"))?;
            return Err(error.context("nothing was changed"));
        }
        Ok(intend(None)?)
    }

    fn write(&self, kept: &Kept, index: &Index, trees: &mut Trees, plan: &Plan) -> Result<()> {
        for (part, steps) in &plan.0 {
            // A workspace that has been removed on the host is made again.
            let mut missing = OpenTree::at(self.folder(kept, Holds::Workspace));
            let tree = match trees.iter_mut().find(|(top, _)| top == part.word()) {
                Some((_, tree)) => tree,
                None if *part == Part::Workspace => &mut missing,
                None => anyhow::bail!("its {} cannot be opened", part.holds()),
            };
            tree.write(|sink| index.apply(steps, sink))?;
        }
        Ok(())
    }

    /// Takes up a restore that a crash has cut short.
    pub(in crate::data) fn finish_restore(
        &self,
        kept: &Arc<Kept>,
        id: &str,
        selection: &Selection,
    ) -> Result<()> {
        let _pause = self.stand_still(kept)?;
        self.make_like(&mut self.album(kept, 0)?, id, selection)
    }

    /// Goes from whatever state the files are in to that of a snapshot, and drops the intent.
    fn make_like(&self, album: &mut Album, id: &str, selection: &Selection) -> Result<()> {
        let (kept, target) = (album.kept.clone(), album.find(id)?.clone());
        let (mut trees, unopened) = self.open_trees(&kept, top_of);
        let (mut present, index) = self.present(album, &mut trees, true)?;
        present.details.lacks.extend(unopened);
        let plan = Plan::new(&index, &present, &target, selection)?;
        if !plan.0.is_empty() {
            self.must_be_safe(&kept, &index, &present, &plan)?;
            anyhow::ensure!(
                present.details.subject == target.details.subject,
                "its workspace is another by now"
            );
            self.save(album, present, INTERRUPTED, format!("half way to {id}"))?;
            self.write(&kept, &index, &mut trees, &plan)?;
        }
        Ok(Handle::current().block_on(self.set_intent(&kept.folder, None))?)
    }
}

fn must_fit(
    index: &Index,
    present: &Snapshot,
    target: &Snapshot,
    selection: &Selection,
    who: &Principal,
) -> Result<()> {
    let only_home = "To restore HOME alone, pass --only home";
    if selection.has_workspace() && present.details.subject != target.details.subject {
        return refuse(
            Reason::Unsupported,
            "the conversation had another `workspace` when that snapshot was taken",
            only_home,
        );
    } else if selection.has_workspace()
        && present.details.subject.is_some()
        && *who != Principal::Operator
    {
        return refuse(
            Reason::Forbidden,
            "only the operator restores a shared workspace",
            only_home,
        );
    } else if let Some(path) = selection.first_unknown(index, [present, target])? {
        let message = format!(
            "{} is neither in the snapshot nor among the present files",
            path.display()
        );
        return refuse(
            Reason::NotFound,
            message,
            "A path starts at the workspace, or after `~/` at HOME",
        );
    }
    Ok(())
}
