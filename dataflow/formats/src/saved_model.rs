//! A SavedModel folder: a graph, what must run before it is used, and its signatures.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use prost::Message;
use tensorlane_base::{Context, Result, bail, ensure, error};

use crate::MAX_GRAPH_BYTES;
use crate::proto::{self, AssetFileDef, DataType, GraphDef, MetaGraphDef, SignatureDef};
use crate::proto::{TensorInfo, TensorProto, TensorShapeProto};
use crate::read::{Source, read_text};

const BINARY: &str = "saved_model.pb";
const TEXT: &str = "saved_model.pbtxt";
/// TensorFlow 2 names a model's initialiser as the one output of this signature.
const INIT_SIGNATURE: &str = "__saved_model_init_op";
const TRAIN_SIGNATURE: &str = "__saved_model_train_op";
/// TensorFlow 1 names the initialiser in the first of these collections that exists.
const INIT_COLLECTIONS: [&str; 2] = ["saved_model_main_op", "legacy_init_op"];
const ASSET_COLLECTION: &str = "saved_model_assets";

/// One of the meta graphs in a SavedModel.
#[derive(Debug)]
pub struct SavedModel {
    /// Its nodes and functions.
    pub graph: GraphDef,
    /// The steps to run once, in order: restoring the variables, then initialising the rest.
    pub setup: Vec<Setup>,
    /// The ways to call it, by name.
    pub signatures: BTreeMap<String, Signature>,
}

/// A step that is run for its effect.
#[derive(Debug, PartialEq)]
pub struct Setup {
    /// The node to run.
    pub target: String,
    /// The string tensors to feed, and the path for each.
    pub feeds: Vec<(String, PathBuf)>,
}

/// The tensors that go in and come out, by key.
///
/// Each component of a sparse tensor has its own key, as in `x.indices`, and so does each component
/// of a composite tensor, as in `x.0`.
#[derive(Debug, PartialEq)]
pub struct Signature {
    /// What to feed.
    pub inputs: BTreeMap<String, Port>,
    /// What to fetch.
    pub outputs: BTreeMap<String, Port>,
    /// The values of inputs that need not be given.
    pub defaults: BTreeMap<String, TensorProto>,
}

/// One of a signature's tensors.
#[derive(Debug, PartialEq)]
pub struct Port {
    /// Its name in the graph.
    pub tensor: String,
    /// Its `DataType` number.
    pub dtype: i32,
    /// Its shape, if the signature gives one.
    pub shape: Option<TensorShapeProto>,
}

impl SavedModel {
    /// The folder to read as a SavedModel, if `path` is a folder or a SavedModel's main file.
    pub fn folder(path: &Path) -> Option<&Path> {
        match path.file_name() {
            _ if path.is_dir() => Some(path),
            Some(name) if name == BINARY || name == TEXT => path.parent(),
            _ => None,
        }
    }

    /// Reads the meta graph that has exactly these tags. The paths in its setup are absolute.
    pub fn read(folder: &Path, tags: &[impl AsRef<str>]) -> Result<Self> {
        let folder = std::path::absolute(Path::new(".").join(folder))?;
        let graphs = meta_graphs(&folder)?;
        let tags = tags.iter().map(AsRef::as_ref).collect();
        choose(graphs, &tags).and_then(|it| Self::new(it, &folder)).context(|| folder.display())
    }

    fn new(mut meta: MetaGraphDef, folder: &Path) -> Result<Self> {
        let assets = assets(&meta, folder)?;
        let mut setup = Vec::new();
        // A model with no variables may have a saver all the same.
        if let Some(saver) = meta.saver_def.take()
            && folder.join("variables/variables.index").exists()
        {
            let prefix = (saver.filename_tensor_name, folder.join("variables/variables"));
            let feeds = assets.iter().cloned().chain([prefix]).collect();
            setup.push(Setup { target: saver.restore_op_name, feeds });
        }
        setup.extend(init_op(&meta)?.map(|target| Setup { target, feeds: assets }));
        for Setup { target, .. } in &mut setup {
            target.truncate(target.find(':').unwrap_or(target.len()));
        }

        let signatures = meta.signature_def.into_iter();
        let signatures = signatures
            .filter(|(name, _)| name != INIT_SIGNATURE && name != TRAIN_SIGNATURE)
            .map(|(name, SignatureDef { inputs, outputs, defaults })| {
                (name, Signature { inputs: ports(inputs), outputs: ports(outputs), defaults })
            });
        let graph = meta.graph_def.ok_or_else(|| error!(InvalidArgument, "it holds no graph"))?;
        Ok(Self { graph, setup, signatures: signatures.collect() })
    }
}

fn meta_graphs(folder: &Path) -> Result<Vec<MetaGraphDef>> {
    let binary = folder.join(BINARY);
    let text = folder.join(TEXT);
    let model = if binary.exists() {
        Source::open(&binary)
            .and_then(|source| source.rest(MAX_GRAPH_BYTES))
            .and_then(|bytes| proto::decode_saved_model(bytes.into()))
            .context(|| binary.display())?
    } else if text.exists() {
        read_text(&text, MAX_GRAPH_BYTES)
            .and_then(|text| proto::text::parse_saved_model(&text))
            .context(|| text.display())?
    } else {
        let folder = folder.display();
        bail!(InvalidArgument, "{folder}: this folder has no {BINARY}, so it is not a SavedModel");
    };
    Ok(model.meta_graphs)
}

fn choose(mut graphs: Vec<MetaGraphDef>, wanted: &BTreeSet<&str>) -> Result<MetaGraphDef> {
    fn tags(meta: &MetaGraphDef) -> BTreeSet<&str> {
        meta.meta_info_def.iter().flat_map(|info| &info.tags).map(String::as_str).collect()
    }
    ensure!(!graphs.is_empty(), InvalidArgument, "it holds no meta graph");
    if let Some(at) = graphs.iter().position(|meta| tags(meta) == *wanted) {
        return Ok(graphs.swap_remove(at));
    }
    let show = |tags: &BTreeSet<&str>| format!("'{:.100}'", Vec::from_iter(tags.clone()).join(","));
    let known: Vec<_> = graphs.iter().take(20).map(|meta| show(&tags(meta))).collect();
    bail!(NotFound, "no meta graph has the tags {}; there is {}", show(wanted), known.join(", "))
}

fn init_op(meta: &MetaGraphDef) -> Result<Option<String>> {
    if let Some(signature) = meta.signature_def.get(INIT_SIGNATURE) {
        return Ok(signature.outputs.get(INIT_SIGNATURE).map(|info| info.name.clone()));
    }
    let found = INIT_COLLECTIONS.iter().find_map(|&name| meta.collection_def.get_key_value(name));
    let Some((name, collection)) = found else { return Ok(None) };
    match collection.node_list.as_ref().map(|list| &list.value[..]) {
        Some([node]) => Ok(Some(node.clone())),
        _ => bail!(InvalidArgument, "the collection '{name}' must hold exactly one node"),
    }
}

fn assets(meta: &MetaGraphDef, folder: &Path) -> Result<Vec<(String, PathBuf)>> {
    let mut assets = meta.asset_file_def.clone();
    if assets.is_empty() {
        let list = meta.collection_def.get(ASSET_COLLECTION).and_then(|it| it.any_list.as_ref());
        for packed in list.iter().flat_map(|list| &list.value) {
            let asset = AssetFileDef::decode(&*packed.value);
            assets
                .push(asset.map_err(|why| error!(InvalidArgument, "an asset is damaged: {why}"))?);
        }
    }
    let feed = |AssetFileDef { tensor_info, filename }| {
        let path = folder.join("assets").join(filename.trim_start_matches('/'));
        (tensor_info.unwrap_or_default().name, path)
    };
    Ok(assets.into_iter().map(feed).collect::<BTreeMap<_, _>>().into_iter().collect())
}

fn ports(infos: BTreeMap<String, TensorInfo>) -> BTreeMap<String, Port> {
    let mut ports = BTreeMap::new();
    for (key, info) in infos {
        let TensorInfo { name, dtype, tensor_shape, coo_sparse, composite_tensor } = info;
        let mut add = |suffix: &str, tensor, dtype, shape| {
            // The key is truncated, or a long one would be copied for each of many components.
            let key = if suffix.is_empty() { key.clone() } else { format!("{key:.256}.{suffix}") };
            ports.insert(key, Port { tensor, dtype, shape });
        };
        if let Some(sparse) = coo_sparse {
            add("values", sparse.values_tensor_name, dtype, None);
            add("indices", sparse.indices_tensor_name, DataType::DtInt64 as i32, None);
            add("dense_shape", sparse.dense_shape_tensor_name, DataType::DtInt64 as i32, None);
        } else if let Some(composite) = composite_tensor {
            for (at, part) in composite.components.into_iter().enumerate() {
                add(&at.to_string(), part.name, part.dtype, part.tensor_shape);
            }
        } else {
            add("", name, dtype, tensor_shape);
        }
    }
    ports
}
