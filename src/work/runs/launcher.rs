//! Takes a request for a run, and gives it a record and a driver.

use std::sync::Arc;

use berth_engines::BINARY;
use berth_host::files::storage_failed;
use berth_specs::{Principal, Run, RunPhase, RunRequest, Sender, Settings, Text};
use berth_supervisor::tools::Tool;

use super::{
    context::Context, driver::Driver, error::RunError, note::Mode, record,
    sweeper::remove_files_of, tool::ToolCall,
};
use crate::{
    state::Body,
    work::threads::{Route, Routed},
};

#[derive(Clone)]
pub struct Launcher(pub Arc<Context>);

impl Launcher {
    /// Queues a run, and returns it before it has waited for a slot. A detached one is on disk by then.
    pub async fn start(
        &self,
        settings: &Settings,
        mut request: RunRequest,
        owner: Principal,
        mut mode: Mode,
        route: Route,
    ) -> Result<Arc<Run>, RunError> {
        // A retry has to find the output again, so a keyed run keeps a log.
        if request.idempotency_key.is_some() {
            mode = Mode::Detached;
        }
        let run = self.record(settings, &request, owner, mode);
        let thread = self
            .0
            .threads
            .route(settings, route, &run, &mut request)
            .await?;
        if mode != Mode::Detached {
            let driver = Driver::new(&self.0, run.clone(), mode);
            self.0.store.history.show(Body::Run(run.clone()));
            driver.start(request, thread);
            return Ok(run);
        }
        // A task of its own, so that a caller who hangs up cannot leave a stored run that never starts.
        tokio::spawn(self.clone().store_and_start(run, request, thread))
            .await
            .map_err(storage_failed)?
    }

    /// Queues a call of one of the supervisor's tools.
    pub fn call(
        &self,
        settings: &Settings,
        tool: &Tool,
        sender: Option<Sender>,
        owner: Principal,
    ) -> Result<ToolCall, RunError> {
        let mut request = RunRequest {
            sender,
            stdin: Some(tool.takes_input()),
            ..RunRequest::new(words([tool.description()])?)
        };
        let run = self.record(settings, &request, owner, Mode::Service);
        let program = self.0.supervisor.command(BINARY);
        request.command = words(program.into_iter().chain(tool.arguments()))?;

        let driver = Driver::new(&self.0, run.clone(), Mode::Service);
        self.0.store.history.show(Body::Run(run));
        Ok(ToolCall::new(driver.start(request, None)))
    }

    fn record(
        &self,
        settings: &Settings,
        request: &RunRequest,
        owner: Principal,
        mode: Mode,
    ) -> Arc<Run> {
        let folder = self.0.store.kept.folder_of(&settings.name);
        Arc::new(record::queued(settings, &folder, request, owner, mode))
    }

    /// Returns the earlier run instead, if the request repeats its key.
    async fn store_and_start(
        self,
        run: Arc<Run>,
        request: RunRequest,
        thread: Option<Routed>,
    ) -> Result<Arc<Run>, RunError> {
        let Context {
            runs,
            store,
            layout,
            ..
        } = &*self.0;
        let name = &run.metadata.name;
        let _naming = runs.naming.of(name).lock_owned().await;
        // A refused run never ran, so a retry takes its place.
        let earlier = runs
            .get(name)
            .filter(|earlier| earlier.status.phase != RunPhase::Refused || runs.live(name).is_ok());
        match earlier {
            Some(earlier) if record::is_repeat(&earlier.spec, &run.spec) => return Ok(earlier),
            Some(_) => return Err(RunError::KeyReused(name.clone())),
            // A key gives the same name each time, and a forgotten run's files must not pass for this one's.
            None if request.idempotency_key.is_some() => {
                remove_files_of(layout, store, &run).await?
            }
            None => {}
        }
        store.history.put_durably(Body::Run(run.clone())).await?;
        Driver::new(&self.0, run.clone(), Mode::Detached).start(request, thread);
        Ok(run)
    }
}

fn words(words: impl IntoIterator<Item = String>) -> Result<Vec<Text>, RunError> {
    words
        .into_iter()
        .map(|word| word.parse())
        .collect::<Result<_, _>>()
        .map_err(|why| RunError::Tool { why, code: None })
}
