//! A run that goes on until the test lets it end, so that no test depends on how long anything takes.

use std::{
    io::{BufRead, BufReader, Read, Write},
    process::{Child, ChildStdout, Command, Stdio},
};

use super::*;

pub struct Job {
    pub child: Child,
    stdout: BufReader<ChildStdout>,
}

impl Job {
    pub fn spawn(command: &mut Command) -> Self {
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        Self {
            stdout: BufReader::new(child.stdout.take().unwrap()),
            child,
        }
    }

    /// A run that has started, and runs `then` once it is told to finish.
    #[track_caller]
    pub fn start(berth: &Berth, how: &str, then: &str) -> Self {
        let mut job = Self::spawn(&mut berth.sh(
            &format!("{how} -i"),
            &format!("echo started; read -r _; {then}"),
        ));
        assert_eq!(job.line(), "started", "{:?}", job.outcome());
        job
    }

    pub fn line(&mut self) -> String {
        let mut line = String::new();
        self.stdout.read_line(&mut line).unwrap();
        line.trim_end().to_owned()
    }

    pub fn read(&mut self, size: usize) -> Vec<u8> {
        let mut bytes = vec![0; size];
        self.stdout.read_exact(&mut bytes).unwrap();
        bytes
    }

    pub fn say(&mut self, line: &str) {
        writeln!(self.child.stdin.as_ref().unwrap(), "{line}").unwrap();
    }

    pub fn signal(&self, signal: &str) {
        Command::new("kill")
            .args(["-s", signal, &self.child.id().to_string()])
            .ok();
    }

    /// Lets a [started](Self::start) job go on, and gives what it then prints.
    #[track_caller]
    pub fn finish(mut self) -> String {
        self.say("");
        self.ok()
    }
}

impl Run for Job {
    /// Waits for the end, with the input left open.
    fn outcome(&mut self) -> Outcome {
        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        self.stdout.read_to_end(&mut stdout).unwrap();
        self.child
            .stderr
            .take()
            .unwrap()
            .read_to_end(&mut stderr)
            .unwrap();
        std::process::Output {
            status: self.child.wait().unwrap(),
            stdout,
            stderr,
        }
        .into()
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}
