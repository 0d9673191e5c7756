//! `berth token` and `berth kubeconfig`

use anyhow::Result;
use anyhow::ensure;
use base64::{Engine, prelude::BASE64_STANDARD};
use berth_client::api::{Address, Revoked, Token, TokenRequest};
use berth_client::api::{Items, NewToken, TokenInfo};
use berth_specs::{Name, Principal, counted};
use berth_specs::{Span, Timestamp};
use clap::{Args, Subcommand};
use serde_json::Value;
use serde_json::json;

use super::{client::local_client, output};

#[derive(Subcommand)]
pub enum TokenCommand {
    /// Print a new token. It is shown this once
    Create {
        #[command(flatten)]
        whose: Whose,
        /// What to list and revoke it by [default: one that Berth makes up]
        #[arg(long)]
        name: Option<Name>,
        /// End it after this long, such as 90d [default: never]
        #[arg(long, value_name = "DURATION")]
        expires_in: Option<Span>,
    },
    /// List the tokens by name
    List {
        #[command(flatten)]
        form: output::Form,
    },
    /// Revoke one token, or all of someone's, and end the streams that are open with them
    Revoke(Which),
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

#[derive(Args)]
#[group(required = true, multiple = false)]
pub struct Which {
    /// All tokens of this Connector
    connector: Option<Name>,
    /// All of the operator's tokens, and every link to the web page
    #[arg(long)]
    operator: bool,
    /// Only the token of this name
    #[arg(long)]
    name: Option<Name>,
}

fn principal(connector: Option<Name>) -> Principal {
    connector.map_or(Principal::Operator, Principal::Connector)
}

impl TokenCommand {
    pub async fn run(self) -> Result<()> {
        let client = local_client()?;
        match self {
            Self::Create {
                whose,
                name,
                expires_in,
            } => {
                let wanted = NewToken {
                    principal: principal(whose.connector),
                    name,
                    expires_in,
                };
                output::line(client.post::<Token>("tokens", &wanted).await?.token)
            }
            Self::List { form } => {
                let tokens: Items<TokenInfo> = client.get("tokens").await?;
                form.print(&tokens, || table(&tokens.items))
            }
            Self::Revoke(which) => {
                if let Some(name) = &which.connector
                    && client
                        .get::<Value>(&format!("connectors/{name}"))
                        .await
                        .is_err()
                {
                    let tokens: Items<TokenInfo> = client.get("tokens").await?;
                    ensure!(
                        tokens.items.iter().all(|it| it.name != *name),
                        "{name} is a token, and no connector. Run: berth token revoke --name {name}"
                    );
                }
                let Revoked { revoked } = match which.name {
                    Some(name) => {
                        client
                            .post(&format!("tokens/{name}/revoke"), &json!({}))
                            .await?
                    }
                    None => {
                        client
                            .post(
                                "tokens/revoke",
                                &TokenRequest {
                                    principal: principal(which.connector),
                                },
                            )
                            .await?
                    }
                };
                output::line(format_args!("{} revoked", counted(revoked, "token")))
            }
        }
    }
}

fn table(tokens: &[TokenInfo]) -> String {
    let mut rows = vec![
        ["NAME", "FOR", "CREATED", "EXPIRES"]
            .map(String::from)
            .into(),
    ];
    for token in tokens {
        let expires = match token.expires_at {
            Some(time) if time <= Timestamp::now() => "expired".into(),
            Some(time) => time.to_string(),
            None => "never".into(),
        };
        let created = token.created_at.map_or("-".into(), |time| time.to_string());
        rows.push(vec![
            token.name.to_string(),
            token.principal.to_string(),
            created,
            expires,
        ]);
    }
    output::columns(rows)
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
        let wanted = NewToken {
            principal: principal(self.connector),
            name: None,
            expires_in: None,
        };
        let Token { token, .. } = client.post("tokens", &wanted).await?;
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
