//! `berth token` and `berth kubeconfig`

use anyhow::Result;
use base64::{Engine, prelude::BASE64_STANDARD};
use berth_client::api::{Address, Revoked, Token, TokenRequest};
use berth_specs::{Name, Principal, counted};
use clap::{Args, Subcommand};
use serde_json::json;

use super::{client::local_client, output};

#[derive(Subcommand)]
pub enum TokenCommand {
    /// Print a new token. It is shown this once
    Create(Whose),
    /// Revoke all of someone's tokens, and end the streams that are open with them
    Revoke(Whose),
}

#[derive(Args)]
#[group(required = true, multiple = false)]
pub struct Whose {
    /// The name of a Connector record
    connector: Option<Name>,
    /// The operator, who may do everything
    #[arg(long)]
    operator: bool,
}

fn request(connector: Option<Name>) -> TokenRequest {
    TokenRequest {
        principal: connector.map_or(Principal::Operator, Principal::Connector),
    }
}

impl TokenCommand {
    pub async fn run(self) -> Result<()> {
        let client = local_client()?;
        match self {
            Self::Create(whose) => output::line(
                client
                    .post::<Token>("tokens", &request(whose.connector))
                    .await?
                    .token,
            ),
            Self::Revoke(whose) => {
                let Revoked { revoked } = client
                    .post("tokens/revoke", &request(whose.connector))
                    .await?;
                output::line(format_args!("{} revoked", counted(revoked, "token")))
            }
        }
    }
}

#[derive(Args)]
#[command(
    after_help = "The daemon has to run with --listen. Keep the config as you would a password."
)]
pub struct Kubeconfig {
    /// Act as this connector, and not as the operator
    #[arg(long, value_name = "NAME")]
    connector: Option<Name>,
}

impl Kubeconfig {
    pub async fn run(self) -> Result<()> {
        let client = local_client()?;
        let Address { url, certificate } = client.get("address").await?;
        let Token { token } = client.post("tokens", &request(self.connector)).await?;
        output::print(serde_yaml::to_string(&json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "berth",
            "contexts": [{"name": "berth", "context": {"cluster": "berth", "user": "berth"}}],
            "clusters": [{"name": "berth", "cluster": {"server": url, "certificate-authority-data": BASE64_STANDARD.encode(certificate)}}],
            "users": [{"name": "berth", "user": {"token": token}}],
        }))?)
    }
}
