//! Where feeds come into the partitions, and fetches leave them.

use tensorlane_base::{Result, ensure};
use tensorlane_formats::proto::attr_value::Value;

use super::{FeedFetchMode, Location, Partitioner, Source};
use crate::ops::gpu::resides;
use crate::{Feed, Node, TypeCode, ops};

impl Partitioner<'_> {
    pub fn add_feeds(&mut self, feeds: &[Feed], mode: FeedFetchMode) -> Result<()> {
        self.mode = mode;
        for (index, feed) in feeds.iter().enumerate().filter(|_| mode == FeedFetchMode::AtClient) {
            self.add_arg(index, self.client, feed.dtype.map(Into::into))?;
        }
        Ok(())
    }

    /// The `_Arg` from which a node on `device` gets a feed.
    pub(super) fn feed_for(
        &mut self,
        feed: usize,
        device: usize,
        is_for_gpu: bool,
    ) -> Result<Location> {
        let device = if self.mode == FeedFetchMode::AtClient { self.client } else { device };
        if let Some(&node) = self.args.get(&(feed, device)) {
            return Ok(Location { device, node });
        }
        let fed = self.request.feeds[feed];
        let code = self.request.graph.nodes()[fed.node].output_code(fed.slot);
        let location = self.add_arg(feed, device, code)?;
        self.move_to_gpu_if(is_for_gpu && resides(code), location);
        Ok(location)
    }

    /// Adds an `_Arg` for a feed. If a placeholder is fed, the `_Arg` takes its name.
    fn add_arg(&mut self, feed: usize, device: usize, code: Option<TypeCode>) -> Result<Location> {
        let mut arg = self.port(ops::ARG, feed, device, code)?;
        let fed = &self.request.graph.nodes()[self.request.feeds[feed].node];
        if fed.is_placeholder() {
            arg.name.clone_from(&fed.name);
        } else {
            let slot = self.request.feeds[feed].slot;
            arg.name = self.request.graph.free_name(format!("_feed/{}/output_{slot}", fed.name));
        }
        let node = self.push(device, arg, 0);
        self.args.insert((feed, device), node);
        Ok(Location { device, node })
    }

    fn port(
        &mut self,
        op: &'static str,
        overall: usize,
        device: usize,
        code: Option<TypeCode>,
    ) -> Result<Node> {
        let count = self.ports.entry((device, op)).or_default();
        let index = std::mem::replace(count, *count + 1);
        let mut node = self.generate(op, &[("index", index)], code)?;
        if self.mode != FeedFetchMode::AtClient {
            node.attrs = node.attrs.with(ops::OVERALL, Value::I(overall as i64));
        }
        Ok(node)
    }

    pub fn add_fetches(&mut self, placement: &[usize], slack: &[u64]) -> Result<()> {
        for (index, &fetch) in self.request.fetches.iter().enumerate() {
            let frame = self.frames.of_outputs[fetch.node];
            let name = self.request.graph.tensor_name(fetch);
            ensure!(
                frame == 0,
                InvalidArgument,
                "cannot fetch '{name}', which is {}",
                self.frames.describe(frame)
            );
            let code = self.request.graph.nodes()[fetch.node].output_code(fetch.slot);
            ensure!(
                self.mode != FeedFetchMode::AtClient || !code.is_some_and(TypeCode::is_opaque),
                Unimplemented,
                "cannot fetch '{name}', which is a handle or a variant"
            );
            self.slack = slack[fetch.node];
            let stays = self.mode == FeedFetchMode::InPlace { gathered: false };
            let stays = stays || code == Some(TypeCode::RESOURCE);
            let device = if stays { placement[fetch.node] } else { self.client };
            let input = self.import(Source::Tensor(fetch), device)?;
            let input = if stays { input } else { self.copied(input, device, false)? };
            let mut retval = self.port(ops::RETVAL, index, device, self.code(device, input))?;
            retval.inputs.push(input);
            let is_on_gpu = stays && self.parts[&device].0.nodes()[input.node].device.is_gpu();
            let node = self.push(device, retval, self.slack);
            self.move_to_gpu_if(is_on_gpu, Location { device, node });
        }
        Ok(())
    }
}
