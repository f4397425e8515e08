//! Keeps the compiler in step with the cluster's namespaces, pods and policies.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::fmt::Debug;

use futures::StreamExt;
use k8s_openapi::api::core::v1::Namespace;
use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::api::ObjectMeta;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource};
use netpol::Name;
use netpol::compiler::Compiler;
use netpol::pod::{self, ApiPod, Pod};
use netpol::policy::Policy;
use serde::de::DeserializeOwned;
use tokio::time::sleep;

use super::feed::PolicyFeed;
use crate::backoff::WatchBackoff;

/// A kind of object that the compiler takes.
trait Input: Resource + Clone + DeserializeOwned + Debug + Send + 'static {
    const PLURAL: &str;
    type Key: Ord;

    fn key(metadata: &ObjectMeta) -> Self::Key;
    fn known(compiler: &Compiler) -> BTreeSet<Self::Key>;
    fn set(compiler: &mut Compiler, key: &Self::Key, object: Option<Self>);
}

impl Input for Namespace {
    const PLURAL: &str = "namespaces";
    type Key = String;

    fn key(metadata: &ObjectMeta) -> String {
        metadata.name.clone().unwrap_or_default()
    }

    fn known(compiler: &Compiler) -> BTreeSet<String> {
        compiler.namespace_names()
    }

    fn set(compiler: &mut Compiler, name: &String, namespace: Option<Self>) {
        let labels = namespace.map(|namespace| namespace.metadata.labels.unwrap_or_default());
        compiler.set_namespace(name, labels);
    }
}

impl Input for ApiPod {
    const PLURAL: &str = "pods";
    type Key = Name;

    fn key(metadata: &ObjectMeta) -> Name {
        Name::of(metadata)
    }

    fn known(compiler: &Compiler) -> BTreeSet<Name> {
        compiler.pod_names()
    }

    fn set(compiler: &mut Compiler, name: &Name, pod: Option<Self>) {
        compiler.set_pod(name, pod.and_then(Pod::of));
    }
}

impl Input for NetworkPolicy {
    const PLURAL: &str = "networkpolicies";
    type Key = Name;

    fn key(metadata: &ObjectMeta) -> Name {
        Name::of(metadata)
    }

    fn known(compiler: &Compiler) -> BTreeSet<Name> {
        compiler.policy_names()
    }

    fn set(compiler: &mut Compiler, name: &Name, policy: Option<Self>) {
        compiler.set_policy(name, policy.as_ref().map(Policy::of));
    }
}

pub async fn follow_cluster(client: &kube::Client, feed: &PolicyFeed) -> ! {
    tokio::select! {
        never = feed.distribute() => never,
        never = keep_watching(client, feed) => never,
    }
}

/// After any failure it lists everything again, since only the end of a list shows that it is up to date.
async fn keep_watching(client: &kube::Client, feed: &PolicyFeed) -> ! {
    let mut backoff = WatchBackoff::default();
    let mut has_failed = false;
    loop {
        let lists_left = Cell::new(3);
        let on_listed = || {
            lists_left.set(lists_left.get() - 1);
            if lists_left.get() == 0 {
                feed.set_current();
            }
        };
        let pods = Api::<ApiPod>::all_with(client.clone(), &pod::api_resource());
        let reason = tokio::select! {
            reason = watch(Api::<Namespace>::all(client.clone()), feed, on_listed) => reason,
            reason = watch(pods, feed, on_listed) => reason,
            reason = watch(Api::<NetworkPolicy>::all(client.clone()), feed, on_listed) => reason,
        };
        let was_current = lists_left.get() == 0;
        if was_current || !has_failed {
            tracing::warn!("the nodes get no changes to their NetworkPolicy rules while {reason}");
        }
        has_failed = true;
        feed.set_stale(reason);
        sleep(backoff.next().unwrap_or_default()).await;
    }
}

/// It ends with the reason why it cannot go on.
async fn watch<K: Input>(api: Api<K>, feed: &PolicyFeed, on_listed: impl Fn()) -> String {
    let mut events = watcher::watcher(api, watcher::Config::default()).boxed();
    let mut unlisted = feed.change(|compiler| K::known(compiler));
    loop {
        match events.next().await.expect("a watcher has no end") {
            Ok(Event::Init) => {}
            Ok(Event::InitApply(object) | Event::Apply(object)) => {
                let key = K::key(object.meta());
                unlisted.remove(&key);
                feed.change(|compiler| K::set(compiler, &key, Some(object)));
            }
            Ok(Event::Delete(object)) => {
                feed.change(|compiler| K::set(compiler, &K::key(object.meta()), None));
            }
            Ok(Event::InitDone) => {
                for gone in std::mem::take(&mut unlisted) {
                    feed.change(|compiler| K::set(compiler, &gone, None));
                }
                on_listed();
            }
            Err(error) => return format!("it cannot watch {}: {error}", K::PLURAL),
        }
        // A page of a list arrives at once, and the hub has packets to relay meanwhile.
        tokio::task::coop::consume_budget().await;
    }
}
