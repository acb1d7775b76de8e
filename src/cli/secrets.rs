//! `holdfast secrets`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use base::text::{printable, quoted};
use model::secret::DOCKER_CONFIG_KEY;
use serde::Serialize;
use wire::pb::secret::{
    CreateSecretRequest, DeleteSecretRequest, ListSecretsRequest, Secret, SecretListFilter, SecretType,
};

use super::{
    client::{Client, answer},
    secret_files, terminal,
};

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Arguments {
    /// Print a JSON array
    #[arg(long)]
    json: bool,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Store a secret, encrypted, and print its id. Its values cannot be read back
    Create {
        /// A key, whose value is this shell's variable of that name, or what FILE holds
        #[arg(value_name = "KEY[=@FILE]", required_unless_present = "docker_config")]
        values: Vec<String>,
        /// Store the registry logins in this Docker config.json, for the SDK's registry_credential_id
        #[arg(long, value_name = "FILE", conflicts_with = "values")]
        docker_config: Option<PathBuf>,
        /// Only runs in this namespace can use it; those of `holdfast run` are in default
        #[arg(long, default_value = "default")]
        namespace: String,
    },
    /// Delete secrets. The sandboxes that have their values keep them
    #[command(alias = "remove")]
    Rm {
        #[arg(required = true, value_name = "ID")]
        ids: Vec<String>,
    },
}

/// Its JSON is a promise: fields are added, never changed.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Row {
    id: String,
    namespace: String,
    keys: Vec<String>,
    labels: wire::labels::Labels,
    created_at: String,
}

impl From<Secret> for Row {
    fn from(Secret { id, namespace, data_keys, labels, created_at, .. }: Secret) -> Self {
        Self {
            id,
            namespace,
            keys: data_keys,
            labels,
            created_at: created_at.unwrap_or_default().to_string(),
        }
    }
}

async fn list(client: &Client, json: bool) -> Result<()> {
    let (mut rows, mut filter) = (Vec::new(), SecretListFilter::default());
    loop {
        let page = answer(client.secrets().list_secrets(ListSecretsRequest { filter: Some(filter.clone()) }))
            .await?;
        rows.extend(page.secrets.into_iter().map(Row::from));
        filter.cursor = page.next_cursor;
        if filter.cursor.is_empty() {
            break;
        }
    }
    if json {
        return terminal::print(&serde_json::to_string_pretty(&rows)?);
    }
    let cells = rows.into_iter().map(|row| {
        let owner = row.labels.get(wire::labels::OWNER).map_or("-", String::as_str);
        [&row.id, &row.namespace, &row.keys.join(", "), &row.created_at, owner].map(printable)
    });
    let table: Vec<_> = [["ID", "NAMESPACE", "KEYS", "CREATED", "OWNER"].map(String::from)]
        .into_iter()
        .chain(cells)
        .collect();
    terminal::print(&terminal::table(&table))
}

pub async fn run(Arguments { json, command }: Arguments) -> Result<u8> {
    let client = Client::connect().await?;
    match command {
        None => list(&client, json).await?,
        Some(Command::Create { values, docker_config, namespace }) => {
            let kind =
                if docker_config.is_some() { SecretType::DockerConfigJson } else { SecretType::Opaque };
            let login = docker_config.map(|file| {
                Ok((DOCKER_CONFIG_KEY.into(), secret_files::read_text("--docker-config", &file)?))
            });
            let values = values
                .iter()
                .map(|text| secret_files::named_value("secrets create", text, secret_files::for_any_use));
            let mut request = CreateSecretRequest { namespace, r#type: kind.into(), ..Default::default() };
            for given in values.chain(login) {
                let (key, value) = given?;
                ensure!(!value.is_empty(), "secrets create: the value of {} is empty", quoted(&key));
                ensure!(
                    !request.string_data.contains_key(&key),
                    "secrets create: {} is given twice",
                    quoted(&key)
                );
                request.string_data.insert(key, value);
            }
            terminal::print(
                &answer(client.secrets().create_secret(request)).await?.secret.unwrap_or_default().id,
            )?;
        }
        Some(Command::Rm { ids }) => {
            for secret_id in ids {
                let deleted =
                    answer(client.secrets().delete_secret(DeleteSecretRequest { secret_id })).await?;
                terminal::print(&deleted.secret.unwrap_or_default().id)?;
            }
        }
    }
    Ok(0)
}
