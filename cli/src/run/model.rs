//! Reads the model, and resolves the names in `--feed` and `--fetch` to its tensors.

use std::collections::BTreeMap;

use tensorlane_base::{Error, Result, bail, ensure, error, list_first};
use tensorlane_formats::proto::{GraphDef, TensorProto};
use tensorlane_formats::read_graph;
use tensorlane_formats::saved_model::{Port, SavedModel, Signature};

use super::args::Args;

const DEFAULT_TAG: &str = "serve";
const DEFAULT_SIGNATURE: &str = "serving_default";
/// The most names that an error lists.
const SHOWN: usize = 20;

/// Reads the model. A frozen graph is one with no setup and no signatures.
pub fn read(args: &Args) -> Result<SavedModel> {
    let Some(folder) = SavedModel::folder(&args.model) else {
        let graph = read_graph(&args.model)?;
        return Ok(SavedModel { graph, setup: Vec::new(), signatures: BTreeMap::new() });
    };
    let default = [DEFAULT_TAG.to_owned()];
    let mut model =
        SavedModel::read(folder, if args.tag.is_empty() { &default } else { &args.tag })?;
    if let Some(name) = &args.signature {
        let known = model.signatures.contains_key(name);
        let all = list(model.signatures.keys());
        ensure!(known, NotFound, "the model has no signature '{name}'; it has {all}");
        model.signatures.retain(|other, _| other == name);
    }
    Ok(model)
}

/// The step that the flags ask for.
pub struct Call {
    /// The tensor of each `--feed`.
    feeds: Vec<String>,
    /// The other tensors to feed, with the values that the signature has for them.
    pub defaults: Vec<(String, TensorProto)>,
    /// Each fetch's display name and tensor name.
    pub fetches: Vec<(String, String)>,
    /// The signature's inputs that have no value. That is an error only if a fetch needs one.
    unfed: Vec<String>,
}

impl Call {
    pub fn new(args: &Args, SavedModel { graph, signatures, .. }: &SavedModel) -> Result<Self> {
        let only = signatures.first_key_value().filter(|_| signatures.len() == 1);
        let chosen = signatures.get_key_value(DEFAULT_SIGNATURE).or(only);
        let choose = || format!("choose one of {} with --signature", list(signatures.keys()));
        let resolve =
            |name: &String, what, ports: fn(&Signature) -> &BTreeMap<String, Port>| match chosen
                .and_then(|(_, signature)| ports(signature).get(name))
            {
                Some(port) => Ok(port.tensor.clone()),
                None if signatures.is_empty() || has_node(graph, name) => Ok(name.clone()),
                None => Err(match chosen {
                    Some((key, signature)) => error!(
                        NotFound,
                        "'{name}' is neither a node nor an {what} of the signature '{key}'; \
                         its {what}s are {}",
                        list(ports(signature).keys())
                    ),
                    None => error!(NotFound, "'{name}' is not a node; for keys, {}", choose()),
                }),
            };

        let feeds = args.feed.iter().map(|(name, _)| resolve(name, "input", |it| &it.inputs));
        let feeds: Vec<_> = feeds.collect::<Result<_>>()?;
        let fetch = |name: &String| Ok((name.clone(), resolve(name, "output", |it| &it.outputs)?));
        let fetches = match chosen {
            _ if !args.fetch.is_empty() => args.fetch.iter().map(fetch).collect::<Result<_>>()?,
            Some((_, signature)) => signature.outputs.keys().map(fetch).collect::<Result<_>>()?,
            None if signatures.is_empty() => {
                bail!(InvalidArgument, "the model has no signature; name tensors with --fetch")
            }
            None => bail!(InvalidArgument, "no signature is '{DEFAULT_SIGNATURE}'; {}", choose()),
        };

        let mut call = Self { feeds, defaults: Vec::new(), fetches, unfed: Vec::new() };
        let Some((_, signature)) = chosen else { return Ok(call) };
        for (key, Port { tensor, .. }) in &signature.inputs {
            if call.feeds.iter().any(|fed| short(fed) == short(tensor)) {
                continue;
            }
            match signature.defaults.get(key) {
                Some(value) => call.defaults.push((tensor.clone(), value.clone())),
                None => call.unfed.push(key.clone()),
            }
        }
        Ok(call)
    }

    /// The step's signature. The feeds from `--feed` come first, and then the defaults.
    pub fn step(&self) -> tensorlane_graph::Signature {
        let defaults = self.defaults.iter().map(|(tensor, _)| tensor);
        tensorlane_graph::Signature {
            feeds: self.feeds.iter().chain(defaults).cloned().collect(),
            fetches: self.fetches.iter().map(|(_, tensor)| tensor.clone()).collect(),
            targets: Vec::new(),
        }
    }

    /// Adds the unfed signature keys to a planning error, which names only tensors.
    pub fn explain(&self, error: Error) -> Error {
        if self.unfed.is_empty() {
            return error;
        }
        Error::new(
            error.kind(),
            format_args!("{error} (no --feed for {})", list(self.unfed.iter())),
        )
    }
}

fn short(tensor: &str) -> &str {
    tensor.strip_suffix(":0").unwrap_or(tensor)
}

fn has_node(graph: &GraphDef, tensor: &str) -> bool {
    let name = tensor.split_once(':').map_or(tensor, |(name, _)| name);
    graph.node.iter().any(|node| node.name == name)
}

fn list<'a>(keys: impl ExactSizeIterator<Item = &'a String>) -> String {
    match keys.len() {
        0 => "none".into(),
        _ => list_first(keys.map(|key| format!("'{key:.200}'")), SHOWN),
    }
}
