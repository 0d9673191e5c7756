//! Host names that lead a daemon to the test's own servers. No name is looked up outside this machine.

use std::{io::Write, net::IpAddr};

use berthd::authority::Authority;

use super::{Berth, Path, Server, fs};

impl Berth<'_> {
    /// Gives the daemon, which is yet to be started, a hosts file and a certificate authority of the test's own.
    pub fn with_own_names(mut self) -> Self {
        fs::write(self.path("nsswitch.conf"), "hosts: files\n").unwrap();
        fs::write(self.path("hosts"), "127.0.0.1 localhost\n").unwrap();
        fs::write(self.path("trusted.pem"), self.authority().certificate).unwrap();
        self.env
            .push(("SSL_CERT_FILE", self.path("trusted.pem").into()));
        let script = format!(
            r#"mount --bind nsswitch.conf /etc/nsswitch.conf && mount --bind hosts /etc/hosts &&
            exec setpriv --reuid={} --regid={} --clear-groups "$@""#,
            self.engine.uid, self.engine.gid
        );
        self.wrapper = ["unshare", "--mount", "sh", "-c", &script, "sh"]
            .map(String::from)
            .into();
        self.wrapper_is_root = true;
        self
    }

    fn authority(&self) -> Authority {
        Authority::open(&self.path("authority"), "The test's authority").unwrap()
    }

    pub fn name(&self, name: &str, address: IpAddr) {
        let mut hosts = fs::File::options()
            .append(true)
            .open(self.path("hosts"))
            .unwrap();
        writeln!(hosts, "{address} {name}").unwrap();
    }

    /// A server with TLS that the daemon trusts, and finds under each of `names`.
    pub fn site(&self, names: &[&str], folder: &Path) -> Server {
        let server = Server::secure(&self.authority(), names, folder);
        for name in names {
            self.name(name, server.address.ip());
        }
        server
    }
}
