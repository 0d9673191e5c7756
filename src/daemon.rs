//! Puts the daemon together, and runs it until it is told to stop.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result};
use berth_controllers::{ContainerName, Controller, Leftovers, Timing};
use berth_engines::{Context as EngineContext, Engines};
use berth_host::{files::readable_folder, layout::Layout};
use berth_specs::Timestamp;
use berth_supervisor::{install::Installed, protocol::Census};
use tokio::sync::{mpsc, watch};

use crate::secrets::Secrets;
use crate::{
    data::{
        Storage, disk,
        provisioner::Provisioner,
        recovery::{Start, open_store},
    },
    egress::Proxy,
    http::{self, Api, Listen},
    links::{Links, News},
    metrics::Metrics,
    state::{Reporter, folder},
    work::{
        leases::Leases,
        runs::{Context as RunContext, Launcher, Recovery, Runs, Sweeper},
        threads::Threads,
    },
};

pub struct Options {
    pub listen: Option<Listen>,
    pub resync: Duration,
    /// How long supervisors, clients and lease holders get to come back after a restart.
    pub grace: Duration,
    pub engine_timeout: Duration,
    pub start: Start,
}

/// Returns only once `stop` has ended, or on a failure to start. Containers and their runs are left as they are.
pub async fn serve(
    layout: Layout,
    options: Options,
    make_engines: impl FnOnce(EngineContext) -> Engines,
    stop: impl Future<Output = ()>,
) -> Result<()> {
    raise_file_limit();
    disk::make_room(&layout);
    let (controller, mailbox) = Controller::new();
    let store = open_store(&layout, options.start).await?;
    let listener = controller.clone();
    store
        .records
        .on_write(move |keys| listener.records_changed(keys.to_vec()));
    let supervisor = readable_folder(&layout.supervisor())
        .and_then(|()| Installed::copy_to(&layout.supervisor()))
        .context("cannot install the supervisor")?;
    let (news, supervisors) = mpsc::unbounded_channel();
    let links = Arc::new(
        Links::open(&layout, &store.secret, news).context("cannot listen for supervisors")?,
    );
    let runs = Runs::new(&layout, store.view.clone());
    let provisioner = Arc::new(Provisioner::new(
        &layout,
        store.clone(),
        links.clone(),
        runs.clone(),
        supervisor.clone(),
        options.engine_timeout,
        make_engines,
    ));
    let metrics = Arc::new(Metrics::default());
    let reporter = Arc::new(Reporter {
        store: store.clone(),
        metrics: metrics.clone(),
    });

    let threads = Threads::new(store.clone());
    let secrets = Secrets::new(&layout, store.clone());
    let proxy = Proxy::new(store.clone(), secrets.clone(), runs.clone());
    let run_context = Arc::new(RunContext {
        layout: layout.clone(),
        store: store.clone(),
        controller: controller.clone(),
        links: links.clone(),
        runs: runs.clone(),
        threads: threads.clone(),
        supervisor,
        grace: options.grace,
        metrics: metrics.clone(),
        secrets,
    });
    let recovery = Recovery(run_context.clone());
    recovery.refuse_queued();
    let sweeper = Sweeper {
        layout: layout.clone(),
        store: store.clone(),
        runs: runs.clone(),
    };
    let leases = Leases::restore(store.clone(), controller.clone(), options.grace);
    let (has_recovered, recovered) = watch::channel(false);
    let storage = Arc::new(Storage {
        layout: layout.clone(),
        store: store.clone(),
        controller: controller.clone(),
        provisioner: provisioner.clone(),
        metrics: metrics.clone(),
        links: links.clone(),
        runs: runs.clone(),
        leases: leases.clone(),
        in_use: Default::default(),
        moves: Default::default(),

        rearranging: Default::default(),
        snapshots: Default::default(),
        noting: Default::default(),
        offsite: Default::default(),
    });
    storage.finish_all();
    let api = Api {
        layout: layout.clone(),
        store: store.clone(),
        controller: controller.clone(),
        runs,
        launcher: Launcher(run_context),
        sweeper: sweeper.clone(),
        threads,
        leases,
        links,
        storage: storage.clone(),
        recovered,
        metrics,
        listening: Default::default(),
    };

    tokio::spawn(pass_on(
        supervisors,
        recovery.clone(),
        proxy,
        controller.clone(),
    ));
    // The folder's records come first, so that no turn is admitted on what it said before.
    let follower = match &layout.specs {
        Some(specs) => Some(folder::Follower::start(specs, store.clone()).await?),
        None => None,
    };
    let servers = http::bind(api, options.listen).await?;
    let timing = Timing {
        resync: options.resync,
        grace: options.grace,
        start: Timestamp::now(),
    };
    let recover = async {
        tokio::time::timeout(options.grace, controller.recovered())
            .await
            .ok();
        recovery.lose_unclaimed();
        has_recovered.send_replace(true);
        sweeper.keep_sweeping().await;
    };
    let follow = async {
        match follower {
            Some(follower) => follower.follow(options.resync).await,
            None => std::future::pending().await,
        }
    };
    tracing::info!(socket = %layout.socket().display(), install = store.install, "serving");
    sd_notify::notify(&[sd_notify::NotifyState::Ready]).ok();
    tokio::select! {
        () = mailbox.reconcile(provisioner.clone(), reporter, timing) => {}
        () = servers => {}
        () = provisioner.follow_events(&controller) => {}
        () = store.history.keep_flushing() => {}
        () = store.totals.keep_flushing() => {}
        () = disk::keep_reserve(&layout, options.resync) => {}
        () = storage.clone().keep_moving_homes(options.resync) => {}
        () = storage.clone().keep_taking_snapshots() => {}
        () = storage.clone().keep_expiring_snapshots() => {}
        () = storage.clone().keep_backing_up() => {}
        () = recover => {}
        () = follow => {}
        () = stop => {}
    }
    tracing::info!("stopping; containers and their runs go on");
    std::fs::remove_file(layout.socket()).ok();
    Ok(store.close().await?)
}

/// Tells the loop what supervisors say. Their runs are adopted first, so it never takes them for idle.
async fn pass_on(
    mut supervisors: mpsc::UnboundedReceiver<(ContainerName, News)>,
    recovery: Recovery,
    proxy: Proxy,
    controller: Controller,
) {
    let leftovers = |census: Census| Leftovers {
        processes: census.leftovers,
        tasks: census.leftover_tasks,
        are_paused: census.is_paused,
    };
    while let Some((container, news)) = supervisors.recv().await {
        let census = match news {
            News::Hello(hello) => {
                recovery.adopt(&container, hello.runs);
                Some(hello.census)
            }
            News::Occupant(occupant) => {
                proxy.welcome(&container, occupant);
                continue;
            }
            News::Census(census) => Some(census),
            News::Gone => {
                proxy.forget(&container);
                None
            }
            News::Connect(host, port, stream) => {
                proxy.connect(&container, &host, port, stream);
                continue;
            }
            News::Proxy(stream) => {
                proxy.serve(&container, stream);
                continue;
            }
        };
        controller.supervisor(&container, census.map(leftovers));
    }
}

/// Each client, watcher and container takes a descriptor, and the usual soft limit is only 1024.
fn raise_file_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(
        Resource::Nofile,
        Rlimit {
            current: maximum,
            maximum,
        },
    )
    .ok();
}
