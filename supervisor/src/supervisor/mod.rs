//! PID 1 of every container.
//!
//! One thread runs the loop below, which talks to the daemon and reaps children, and one task for each
//! run. Runs share the supervisor's uid, so it first puts itself out of their reach: see [`hardening`].

mod allocations;
mod disk;
mod freeze;
mod hardening;
mod kernel;
mod landlock;
mod meter;
mod names;
mod peers;
mod pipe;
mod ports;
mod program;
mod reaper;
mod run;
mod seccomp;
mod senders;
mod spawn;
mod tree;
mod trust;

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::{
    collections::HashMap,
    fs, io,
    net::IpAddr,
    os::{fd::AsRawFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
    time::Duration,
};

use rustix::process::{Pid, Signal, WaitOptions};
use tokio::{
    io::AsyncWriteExt,
    net::UnixStream,
    signal::unix::{SignalKind, signal},
    sync::{mpsc, watch},
    time::{Instant, sleep, sleep_until},
};

pub use self::tree::may_be_a_run;
use self::{disk::Disks, freeze::Paused, meter::Meter};
use self::{
    freeze::Frozen,
    run::{Order, Run},
};
use self::{names::Names, senders::Senders};
use crate::protocol::{
    self, Census, Connection, Control, Finish, GATEWAY_PORT, Hello, Incoming, Inode, KernelLimits,
    LOCALTIME, Link, Message, PROXY_PORT, Purpose, Request, SOCKET, Stream, TICKET, Ticket,
};

/// The argument that makes the `berth` binary a supervisor.
pub const COMMAND: &str = "supervise";

/// How many files a run may open without asking for more.
pub const OPEN_FILES: u64 = 65_536;

/// How often the supervisor dials while the daemon is away.
const REDIAL: Duration = Duration::from_millis(50);
/// Processes are counted this long after one ends, which keeps the count off a turn's path.
const CENSUS_DELAY: Duration = Duration::from_millis(20);
/// Leftover processes can multiply unseen, so while there are any they are counted this often.
const CENSUS_PERIOD: Duration = Duration::from_secs(2);
/// How long leftover processes get to end when the container stops.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(2);

/// Supervises until the daemon says to stop. `folder` holds the ticket and the daemon's socket.
pub fn main(folder: &Path) -> io::Result<()> {
    let ticket = fs::read(folder.join(TICKET)).map_err(|error| {
        io::Error::other(format!(
            "no ticket ({error}): only Berth can start this container"
        ))
    })?;
    let ticket: Ticket = serde_json::from_slice(&ticket)?;
    // The lock shows that it is alive to whoever cannot ask an engine, also while it is paused.
    let _alive = fs::File::open(folder).and_then(|folder| folder.lock_shared().map(|()| folder));
    let mut landlock_failure = None;
    let disks = Disks::default();
    if ticket.on_host {
        // It outlives the daemon, and its run may use sudo, which the hardening would rule out.
        rustix::process::setsid()?;
    } else {
        hardening::apply()?;
        if ticket.no_unix_sockets {
            let mounts = ticket.mounts.iter().map(|mount| &*mount.target);
            landlock_failure = landlock::forbid_writing_in(mounts)
                .err()
                .map(|error| error.to_string());
        }
        allocations::guard(disks.bounds.clone())?;
        kernel::allow_files(OPEN_FILES);
        if let Some(most) = ticket.limits.nproc {
            kernel::limit_processes(most);
        }
    }
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    runtime.block_on(async {
        let calls = ticket
            .address
            .map(|address| answer(folder, address, &ticket.key))
            .transpose()?;
        Supervisor::new(folder, ticket, landlock_failure, disks)?
            .serve(calls)
            .await
    })
}

/// The daemon's calls to a Pod. It cannot reach this ticket to take it back, so that is done here.
#[cfg(feature = "cluster")]
fn answer(folder: &Path, address: IpAddr, key: &str) -> io::Result<mpsc::Receiver<Connection>> {
    fs::remove_file(folder.join(TICKET))?;
    let (listener, (caller, calls)) = (
        crate::pod::tls::Listener::bind(address, key)?,
        mpsc::channel(1),
    );
    tokio::spawn(async move {
        while caller
            .send(Connection::over(listener.answer().await))
            .await
            .is_ok()
        {}
    });
    Ok(calls)
}

#[cfg(not(feature = "cluster"))]
fn answer(_: &Path, _: IpAddr, _: &str) -> io::Result<mpsc::Receiver<Connection>> {
    Err(io::ErrorKind::Unsupported.into())
}

struct Supervisor {
    folder: PathBuf,
    key: String,
    /// What every greeting says. It is found out before any run could tamper with it.
    hello: Hello,
    /// `None` on the host.
    zone: Option<String>,
    filter: Option<seccomp::Filter>,
    runs: HashMap<String, Run>,
    link: watch::Sender<Option<Link>>,
    frozen: Option<Frozen>,
    paused: Option<Paused>,
    disks: Disks,
    meter: Arc<Meter>,
    /// `None` unless the container has the proxy.
    names: Option<Arc<Names>>,
    senders: Senders,
    /// What the daemon has asked of runs while they were frozen, in order.
    postponed: Vec<Request>,
    census_due: Option<Instant>,
}

impl Supervisor {
    fn new(
        folder: &Path,
        ticket: Ticket,
        landlock_failure: Option<String>,
        disks: Disks,
    ) -> io::Result<Self> {
        let is_wrong = |mount: &Inode| {
            !fs::metadata(&mount.target)
                .is_ok_and(|found| (found.dev(), found.ino()) == (mount.device, mount.inode))
        };
        let limits = kernel::limits(Path::new("/"));
        let hello = Hello {
            wanted: ticket.limits,
            version: protocol::VERSION,
            limits: KernelLimits {
                pids: limits.pids.into_iter().chain(ticket.pod_pids).min(),
                ..limits
            },
            wrong_mounts: ticket
                .mounts
                .into_iter()
                .chain(ticket.home)
                .filter(is_wrong)
                .map(|mount| mount.target)
                .collect(),
            landlock_failure,
            ..Hello::default()
        };
        // Some programs need the zone's name; an image without zone files needs the file.
        let named = ticket
            .zone
            .filter(|zone| Path::new("/usr/share/zoneinfo").join(zone).exists());
        let zone = named.unwrap_or_else(|| format!(":{}", folder.join(LOCALTIME).display()));
        let link = watch::Sender::default();
        let meter = Arc::<Meter>::default();
        if is_init() {
            tokio::spawn(meter.clone().keep_sampling());
        }
        // These bind before any run exists, so that none can take their ports.
        let mut names = None;
        if ticket.proxy {
            let daemon = ports::ToDaemon::new(link.subscribe(), meter.clone());
            let listener = ports::bind((Ipv4Addr::LOCALHOST, PROXY_PORT))?;
            tokio::spawn(daemon.clone().serve(listener, Purpose::Proxy));
            names = Some(Names::serve(daemon)?);
        }
        if let Some(socket) = ticket.gateway {
            tokio::spawn(ports::to_socket(
                ports::bind((Ipv4Addr::LOCALHOST, GATEWAY_PORT))?,
                socket,
            ));
        }
        Ok(Self {
            folder: folder.to_owned(),
            key: ticket.key,
            hello,
            zone: (!ticket.on_host).then_some(zone),
            filter: ticket.no_unix_sockets.then(hardening::without_unix_sockets),
            runs: HashMap::new(),
            link,
            frozen: None,
            paused: None,
            disks,
            meter,
            names,
            senders: Senders::default(),
            postponed: Vec::new(),
            census_due: None,
        })
    }

    /// It dials the daemon, unless it has `calls` to wait for.
    async fn serve(mut self, mut calls: Option<mpsc::Receiver<Connection>>) -> io::Result<()> {
        let mut children = signal(SignalKind::child())?;
        let mut incoming: Option<Incoming> = None;
        let mut dial_at = Instant::now();
        loop {
            tokio::select! {
                _ = children.recv() => self.reap(),
                () = sleep_until(self.census_due.unwrap_or(dial_at)), if self.census_due.is_some() => self.count(),
                request = async { incoming.as_mut()?.next().await.ok()? }, if incoming.is_some() => match request {
                    Some(Request::Control(Control::Shutdown)) => break,
                    Some(request) => self.take(request),
                    None => {
                        incoming = None;
                        self.link.send_replace(None);
                        self.freeze(false);
                        self.disks.note_departure();
                    }
                },
                // A daemon whose node was lost never hangs up, so the newest call wins.
                Some(call) = async { calls.as_mut()?.recv().await } => {
                    self.freeze(false);
                    incoming = Some(self.greet(call));
                }
                () = until(dial_at), if incoming.is_none() && calls.is_none() => {
                    incoming = self.dial().await.map(|connection| self.greet(connection));
                    if incoming.is_some() {
                        self.freeze(false);
                    } else if self.is_abandoned() {
                        break;
                    } else if self.disks.are_filling() {
                        // Nobody can say who is writing, so all wait for the daemon.
                        self.freeze(true);
                    }
                    dial_at = Instant::now() + REDIAL;
                }
            }
        }
        self.shut_down().await;
        Ok(())
    }

    async fn dial(&self) -> Option<Connection> {
        // A socket's path holds 107 bytes, so the folder is named by its descriptor.
        let folder = fs::File::open(&self.folder).ok()?;
        let mut socket =
            UnixStream::connect(format!("/proc/self/fd/{}/{SOCKET}", folder.as_raw_fd()))
                .await
                .ok()?;
        socket.write_all(self.key.as_bytes()).await.ok()?;
        Some(socket.into())
    }

    fn greet(&self, connection: Connection) -> Incoming {
        let (link, incoming) = connection.speak(true);
        let runs = self
            .runs
            .iter()
            .map(|(name, run)| (name.clone(), run.note.clone()))
            .collect();
        link.send(Control::Hello(Box::new(Hello {
            runs,
            ..self.hello.clone()
        })));
        self.link.send_replace(Some(link));
        incoming
    }

    fn take(&mut self, request: Request) {
        match request {
            Request::Control(Control::Freeze { frozen }) => self.freeze(frozen),
            Request::Control(Control::Pause { paused: true }) => self.pause(),
            Request::Open(purpose @ (Purpose::Usage | Purpose::Scratch), stream) => {
                self.attach(purpose, stream)
            }
            // A launch or a signal would set a process going.
            _ if self.frozen.is_some() => self.postponed.push(request),
            Request::Control(control) => self.obey(control),
            Request::Open(purpose, stream) => self.attach(purpose, stream),
        }
    }

    fn obey(&mut self, control: Control) {
        match control {
            Control::Pause { .. } => {
                self.paused = None;
                self.hello.census.is_paused = false;
            }
            Control::Launch(mut launch) => {
                self.disks.take_launch(&launch);
                if let Some(names) = &self.names {
                    names.set_routes(&launch.routes);
                }
                if let Some(zone) = &self.zone {
                    launch
                        .defaults
                        .entry("TZ".into())
                        .or_insert_with(|| zone.clone());
                }
                self.runs.entry(launch.run.clone()).or_insert_with(|| {
                    Run::start(*launch, self.filter.clone(), &self.meter, &mut self.senders)
                });
                self.count_soon(CENSUS_PERIOD);
            }
            Control::Signal { run, signal, tree } => {
                self.order(&run, Order::Signal { signal, tree })
            }
            Control::End { run, signal } => self.order(&run, Order::End(signal)),
            Control::Resize { run, columns, rows } => {
                self.order(&run, Order::Resize(columns, rows))
            }
            Control::Annotate { run, note } => {
                if let Some(run) = self.runs.get_mut(&run) {
                    run.note = note;
                }
            }
            Control::Release { run } => {
                self.runs.remove(&run);
                self.count_soon(CENSUS_DELAY);
            }
            Control::Freeze { .. } | Control::Hello(_) | Control::Census(_) | Control::Shutdown => {
            }
        }
    }

    fn order(&self, run: &str, order: Order) {
        if let Some(run) = self.runs.get(run) {
            run.order(order);
        }
    }

    fn attach(&self, purpose: Purpose, stream: Stream) {
        let attached = match purpose {
            Purpose::Output { run, offset } => self.runs.get(&run).map(|run| (run, Some(offset))),
            Purpose::Input { run } => self.runs.get(&run).map(|run| (run, None)),
            Purpose::Usage => {
                let usage = tree::usage(self.meter.proxy_bytes());
                return stream.send(Message::Finish(Finish::Usage(usage)));
            }
            Purpose::Scratch if is_init() => return self.disks.report_scratch(stream),
            Purpose::Scratch | Purpose::Proxy | Purpose::Connect { .. } => None,
        };
        match attached {
            Some((run, Some(offset))) => run.attach_output(stream, offset),
            Some((run, None)) => run.attach_input(stream),
            None => stream.send(Message::Finish(Finish::NoSuchRun)),
        }
    }

    fn freeze(&mut self, frozen: bool) {
        if !frozen {
            self.frozen = None;
            for request in std::mem::take(&mut self.postponed) {
                self.take(request);
            }
        } else if self.frozen.is_none() && is_init() {
            self.frozen = Some(Frozen::new());
        }
    }

    fn pause(&mut self) {
        // An earlier order to go on must not undo this one.
        self.postponed
            .retain(|it| !matches!(it, Request::Control(Control::Pause { .. })));
        let was_frozen = self.frozen.is_some();
        self.freeze(true);
        if let Some(frozen) = &mut self.frozen {
            self.paused.get_or_insert_default().take_over(frozen);
        }
        self.hello.census.is_paused = true;
        self.freeze(was_frozen);
    }

    /// Whether this is a supervisor on the host whose run is over and whose daemon has cleared it away.
    fn is_abandoned(&self) -> bool {
        !is_init() && !self.folder.exists() && self.runs.values().all(|run| run.pid.is_none())
    }

    fn reap(&mut self) {
        while let Some(reaped) = reaper::next() {
            self.disks.written_by_ended += reaped.written;
            self.meter.blame_a_kill();
            if let Some(run) = self
                .runs
                .values_mut()
                .find(|run| run.pid == Some(reaped.pid))
            {
                run.exited(&reaped);
            }
            self.count_soon(CENSUS_DELAY);
        }
    }

    fn count_soon(&mut self, delay: Duration) {
        let due = Instant::now() + delay;
        self.census_due = Some(self.census_due.map_or(due, |earlier| earlier.min(due)));
    }

    fn count(&mut self) {
        let live: Vec<_> = self
            .runs
            .values()
            .filter(|run| run.pid.is_some())
            .map(|run| run.tally.tree)
            .collect();
        let mut census = if is_init() {
            tree::census(&live)
        } else {
            Census::default()
        };
        census.is_paused = self.hello.census.is_paused;
        self.census_due = (census.leftovers > 0).then(|| Instant::now() + CENSUS_PERIOD);
        if census != std::mem::replace(&mut self.hello.census, census)
            && let Some(link) = &*self.link.borrow()
        {
            link.send(Control::Census(census));
        }
    }

    /// Asks every other process to end. The kernel kills those that are left when PID 1 exits.
    async fn shut_down(&mut self) {
        let deadline = Instant::now() + SHUTDOWN_GRACE;
        signal_all(Signal::TERM);
        self.frozen = None;
        self.paused = None;
        while Instant::now() < deadline {
            match rustix::process::wait(WaitOptions::NOHANG) {
                Ok(Some(_)) => {}
                Ok(None) => sleep(Duration::from_millis(5)).await,
                Err(_) => break,
            }
        }
    }
}

fn is_init() -> bool {
    rustix::process::getpid() == Pid::INIT
}

/// Signals every other process in the container, which is what the "group" of PID 1 means. Never on the host.
fn signal_all(signal: Signal) {
    if is_init() {
        rustix::process::kill_process_group(Pid::INIT, signal).ok();
    }
}

/// Like `sleep_until`, but a time that has passed does not wait for the timer's next tick.
async fn until(time: Instant) {
    if time > Instant::now() {
        sleep_until(time).await;
    }
}
