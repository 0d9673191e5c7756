//! What engines may ask of the links.

use std::io;

use async_trait::async_trait;
use berth_controllers::ContainerName;
use berth_engines::{Presence, Supervisors};
use berth_supervisor::protocol::Ticket;
use tokio::sync::watch;

use super::Links;

#[async_trait]
impl Supervisors for Links {
    fn expect(
        &self,
        container: &ContainerName,
        ticket: Ticket,
    ) -> io::Result<watch::Receiver<Presence>> {
        Links::expect(self, container, ticket)
    }

    fn turn_away(&self, container: &ContainerName) {
        Links::turn_away(self, container);
    }

    #[cfg(feature = "kubernetes")]
    fn call(&self, pod: &ContainerName, address: std::net::IpAddr) -> io::Result<()> {
        Links::call(self, pod, address)
    }

    #[cfg(feature = "kubernetes")]
    fn pod_secret(&self) -> String {
        Links::pod_secret(self)
    }

    fn presence(&self, container: &ContainerName) -> watch::Receiver<Presence> {
        Links::presence(self, container)
    }

    fn is_connected(&self, container: &ContainerName) -> bool {
        self.link(container).is_some()
    }

    async fn shut_down(&self, container: &ContainerName) -> bool {
        Links::shut_down(self, container).await
    }

    fn close(&self, container: &ContainerName) -> io::Result<()> {
        Links::close(self, container)
    }

    fn close_unlisted(&self, is_listed: &dyn Fn(&ContainerName) -> bool) {
        Links::close_unlisted(self, is_listed);
    }
}
