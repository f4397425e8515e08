//! From the cluster through the store to what kubelet is served.
#![allow(clippy::unwrap_used)]

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use artifacts::files;
use http::StatusCode;
use model::autonomy::AutonomySettings;
use model::{Problem, Result};
use nodegraft_autonomy::saved::{Key, Mirror, Store};
use nodegraft_autonomy::stand_in::{Reply, SavedApi};
use serde_json::{Value, json};
use tempfile::TempDir;

const PRICES: &str = "/api/v1/namespaces/shop/configmaps/prices";
const LOGIN: &str = "/api/v1/namespaces/shop/secrets/login";

struct Shop {
    root: TempDir,
    mirror: Mirror,
    /// By path. Null stands for an object that the API server refuses.
    cluster: BTreeMap<String, Value>,
    asked: RefCell<Vec<String>>,
}

fn till(spec: Value) -> Value {
    let mut pod = json!({
        "metadata": {"namespace": "shop", "name": "till", "uid": "u1", "resourceVersion": "7"},
        "spec": {
            "nodeName": "one",
            "containers": [{
                "name": "main",
                "imagePullPolicy": "Always",
                "envFrom": [{"secretRef": {"name": "login"}}],
            }],
            "volumes": [{"name": "prices", "configMap": {"name": "prices"}}],
            "fieldOfALaterRelease": true,
        },
        "status": {"phase": "Running", "containerStatuses": [{"containerID": "c1"}]},
    });
    pod["spec"].as_object_mut().unwrap().extend(spec.as_object().unwrap().clone());
    pod
}

impl Shop {
    fn new() -> Self {
        let root = tempfile::tempdir_in("/dev/shm").unwrap();
        let mirror = Mirror::new(Store::open(&root.path().join("objects")), root.path());
        let node = json!({
            "metadata": {"name": "one", "labels": {"a": "b"}},
            "spec": {"taints": [{"key": "gone", "effect": "NoExecute"}]},
        });
        let service = json!({"metadata": {"name": "db"}, "spec": {"clusterIP": "10.0.0.9"}});
        let cluster = [
            ("/api/v1/nodes/one", node),
            (PRICES, json!({"metadata": {"name": "prices"}, "data": {"bread": "2"}})),
            (LOGIN, json!({"metadata": {"name": "login"}, "data": {"pin": "MTIzNA=="}})),
            ("/api/v1/namespaces/shop/services", json!({"items": [service]})),
        ];
        let cluster = cluster.map(|(path, object)| (path.to_owned(), object)).into();
        Self { root, mirror, cluster, asked: RefCell::default() }
    }

    async fn with_till() -> Self {
        let mut shop = Self::new();
        shop.mirror.apply(&till(json!({})));
        shop.save().await.unwrap();
        shop.asked.take();
        shop
    }

    async fn save(&mut self) -> Result<()> {
        let fetch = async |key: &Key| {
            self.asked.borrow_mut().push(key.path());
            match self.cluster.get(&key.path()) {
                Some(Value::Null) => Err(Problem::new("forbidden", "", "")),
                object => Ok(object.cloned()),
            }
        };
        self.mirror.save(fetch).await
    }

    /// Each write makes a new inode.
    fn files(&self) -> BTreeMap<PathBuf, u64> {
        let paths = files::list(&self.root.path().join("objects")).into_iter();
        paths.map(|path| (path.clone(), path.metadata().unwrap().ino())).collect()
    }

    /// As after a boot.
    fn serve<T>(&self, ask: impl FnOnce(&SavedApi<'_>) -> T) -> T {
        let settings = AutonomySettings {
            node_name: "one".into(),
            kubelet_root: self.root.path().into(),
            cluster_domain: "cluster.local".into(),
            may_change_pull_policy: true,
        };
        ask(&SavedApi::new(Store::open(&self.root.path().join("objects")), &settings))
    }

    fn call(&self, method: &str, uri: &str, body: Value) -> Reply {
        self.serve(|api| api.answer(&method.parse().unwrap(), &uri.parse().unwrap(), body))
    }

    fn get(&self, uri: &str) -> Value {
        let Reply::Json(_, body) = self.call("GET", uri, Value::Null) else { panic!("silence") };
        body
    }

    fn write_in_pod(&self, volume: &str) -> PathBuf {
        let directory = self.root.path().join("pods/u1/volumes").join(volume);
        std::fs::create_dir_all(&directory).unwrap();
        directory
    }
}

#[tokio::test]
async fn kubelet_gets_its_pods_whole_with_what_they_use_and_with_local_images() {
    let shop = Shop::with_till().await;
    let pod = &shop.get("/api/v1/pods?fieldSelector=spec.nodeName%3Done")["items"][0];
    assert_eq!(pod["spec"]["containers"][0]["imagePullPolicy"], "IfNotPresent");
    assert_eq!(pod["spec"]["fieldOfALaterRelease"], true);
    let secrets = shop.get("/api/v1/namespaces/shop/secrets?fieldSelector=metadata.name%3Dlogin");
    assert_eq!(secrets["kind"], "SecretList");
    assert_eq!(secrets["items"][0]["data"]["pin"], "MTIzNA==");
    assert_eq!(shop.get(PRICES)["data"]["bread"], "2");
    assert_eq!(shop.get("/api/v1/services")["items"][0]["spec"]["clusterIP"], "10.0.0.9");
    let node = &shop.get("/api/v1/nodes?fieldSelector=metadata.name%3Done")["items"][0];
    assert_eq!((&node["metadata"]["labels"]["a"], &node["spec"]), (&json!("b"), &Value::Null));
    assert_eq!(shop.call("GET", "/api/v1/nodes?watch=true", Value::Null), Reply::Silence);
}

#[tokio::test]
async fn a_claim_leads_to_its_volume_and_that_to_its_driver() {
    let mut shop = Shop::new();
    let claim = "/api/v1/namespaces/shop/persistentvolumeclaims/till-data";
    let driver = "/apis/storage.k8s.io/v1/csidrivers/lvm";
    shop.cluster.extend([
        (claim.into(), json!({"spec": {"volumeName": "disk"}})),
        ("/api/v1/persistentvolumes/disk".into(), json!({"spec": {"csi": {"driver": "lvm"}}})),
        (driver.into(), json!({"spec": {"attachRequired": false}})),
    ]);
    shop.mirror.apply(&till(json!({"volumes": [{"name": "data", "ephemeral": {}}]})));
    shop.save().await.unwrap();
    shop.save().await.unwrap();
    assert_eq!(shop.get(claim)["spec"]["volumeName"], "disk");
    assert_eq!(shop.get("/apis/storage.k8s.io/v1/csidrivers")["items"][0]["kind"], "CSIDriver");

    let csi_nodes = "/apis/storage.k8s.io/v1/csinodes";
    let registration = [
        ("PATCH", "/api/v1/nodes/one/status".into(), StatusCode::OK),
        ("GET", format!("{csi_nodes}/one"), StatusCode::NOT_FOUND),
        ("POST", csi_nodes.into(), StatusCode::CREATED),
        ("PUT", format!("{csi_nodes}/one"), StatusCode::OK),
    ];
    for (method, uri, expected) in registration {
        let reply = shop.call(method, &uri, json!({}));
        assert!(matches!(reply, Reply::Json(code, _) if code == expected), "{method} {uri}");
    }
}

#[tokio::test]
async fn a_pod_at_rest_costs_no_write_and_no_request() {
    let mut shop = Shop::with_till().await;
    let before = shop.files();
    let mut pod = till(json!({}));
    pod["metadata"]["resourceVersion"] = "8".into();
    pod["status"]["conditions"] = json!([{"type": "Ready", "status": "False"}]);
    shop.mirror.apply(&pod);
    shop.save().await.unwrap();
    assert_eq!(shop.asked.take(), [""; 0]);

    shop.mirror.forget_pods();
    shop.mirror.apply(&pod);
    shop.cluster.get_mut(PRICES).unwrap()["metadata"]["annotations"] = json!({"renewed": "now"});
    shop.save().await.unwrap();
    assert_eq!(shop.files(), before);
}

#[tokio::test]
async fn what_a_pod_uses_is_read_again_when_the_pod_takes_it_in() {
    let mut shop = Shop::with_till().await;
    shop.cluster.get_mut(PRICES).unwrap()["data"]["bread"] = "3".into();
    symlink("..2", shop.write_in_pod("kubernetes.io~configmap/prices").join("..data")).unwrap();
    shop.save().await.unwrap();
    assert_eq!(shop.get(PRICES)["data"]["bread"], "3");

    shop.cluster.remove(LOGIN);
    let mut restarted = till(json!({}));
    restarted["status"]["containerStatuses"][0]["containerID"] = "c2".into();
    shop.mirror.apply(&restarted);
    shop.save().await.unwrap();
    assert_eq!(shop.get(LOGIN)["code"], 404);
}

#[tokio::test]
async fn nothing_stays_of_a_pod_that_has_gone_nor_of_a_write_that_was_cut_off() {
    let mut shop = Shop::with_till().await;
    let (whole, _) = shop.files().pop_last().unwrap();
    std::fs::copy(&whole, whole.with_extension("staged")).unwrap();
    shop.mirror.delete(&till(json!({})));
    shop.save().await.unwrap();
    assert_eq!(shop.files(), BTreeMap::new());
}

#[tokio::test]
async fn a_pod_is_not_saved_without_its_secret_and_holds_up_no_other() {
    let mut shop = Shop::new();
    let login = shop.cluster.insert(LOGIN.into(), Value::Null).unwrap();
    let mut other = till(json!({"containers": []}));
    other["metadata"]["name"] = "weather".into();
    shop.mirror.apply(&till(json!({})));
    shop.mirror.apply(&other);
    assert_eq!(shop.save().await.unwrap_err().what, "the pod shop/till is not saved");
    assert_eq!(shop.mirror.saved_pods(), 1);
    shop.mirror.delete(&other);
    shop.save().await.unwrap_err();
    let fetched = shop.files();
    shop.save().await.unwrap_err();
    assert_eq!(shop.files(), fetched);
    assert_eq!(shop.get(PRICES)["data"]["bread"], "2");

    shop.mirror.apply(&other);
    shop.cluster.insert(LOGIN.into(), login);
    shop.save().await.unwrap();
    assert_eq!(shop.mirror.saved_pods(), 2);
}

#[tokio::test]
async fn the_store_has_a_bound() {
    let mut shop = Shop::with_till().await;
    shop.cluster.get_mut(PRICES).unwrap()["data"]["bread"] = "9".repeat(128 << 20).into();
    shop.mirror.forget_pods();
    shop.mirror.apply(&till(json!({})));
    assert!(shop.save().await.unwrap_err().cause.contains("more than 128 MiB"));
    assert_eq!(shop.get(PRICES)["data"]["bread"], "2");
}

#[tokio::test]
async fn a_damaged_secret_does_not_pass_for_one_that_is_gone() {
    let shop = Shop::with_till().await;
    let mut paths = shop.files().into_keys();
    std::fs::write(paths.find(|path| path.to_string_lossy().contains("secrets-")).unwrap(), "{")
        .unwrap();
    let list = "/api/v1/namespaces/shop/secrets?fieldSelector=metadata.name%3Dlogin";
    assert_eq!(shop.get(list)["code"], 503);
    assert_eq!(shop.get(PRICES)["data"]["bread"], "2");
}

#[tokio::test]
async fn it_vouches_for_nobody_and_takes_no_change() {
    let shop = Shop::with_till().await;
    for (method, uri) in [
        ("POST", "/apis/authentication.k8s.io/v1/tokenreviews"),
        ("POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews"),
        ("POST", "/api/v1/nodes"),
        ("DELETE", "/api/v1/namespaces/shop/pods/till"),
        ("PUT", LOGIN),
    ] {
        let reply = shop.call(method, uri, json!({"status": {"allowed": true}}));
        assert!(matches!(reply, Reply::Json(StatusCode::SERVICE_UNAVAILABLE, _)), "{uri}");
    }
}

#[tokio::test]
async fn a_running_pod_keeps_its_token_and_gets_no_other_audiences() {
    let mut shop = Shop::new();
    let sources = json!([{"serviceAccountToken": {"path": "token"}}]);
    shop.mirror
        .apply(&till(json!({"volumes": [{"name": "api", "projected": {"sources": sources}}]})));
    shop.save().await.unwrap();
    let token = |audiences: Value| {
        let request = json!({"spec": {"audiences": audiences, "boundObjectRef": {"name": "till"}}});
        let uri = "/api/v1/namespaces/shop/serviceaccounts/default/token";
        let Reply::Json(_, granted) = shop.call("POST", uri, request) else { panic!("silence") };
        granted["status"]["token"].as_str().unwrap().to_owned()
    };
    let placeholder = token(Value::Null);
    std::fs::write(shop.write_in_pod("kubernetes.io~projected/api").join("token"), "real").unwrap();
    assert_eq!(token(Value::Null), "real");
    assert_eq!(token(json!(["vault"])), placeholder);
}

#[tokio::test]
async fn a_secret_that_cannot_be_read_does_not_keep_a_pod_as_it_was() {
    let mut shop = Shop::with_till().await;
    shop.cluster.insert(LOGIN.into(), Value::Null);
    let mut pod = till(json!({}));
    pod["metadata"]["deletionTimestamp"] = "2027-01-01T00:00:00Z".into();
    pod["status"]["containerStatuses"][0]["containerID"] = "c2".into();
    shop.mirror.apply(&pod);
    shop.save().await.unwrap_err();
    assert!(shop.get("/api/v1/pods")["items"][0]["metadata"]["deletionTimestamp"].is_string());

    let mut namesake = till(json!({}));
    namesake["metadata"]["uid"] = "u2".into();
    shop.mirror.apply(&namesake);
    shop.save().await.unwrap_err();
    assert_eq!(shop.mirror.saved_pods(), 0);
}

#[tokio::test]
async fn what_can_be_no_secrets_name_is_not_asked_for() {
    let mut shop = Shop::new();
    shop.mirror.apply(&till(json!({"imagePullSecrets": [{"name": "my login"}, {}]})));
    shop.save().await.unwrap();
    let asked = shop.asked.take();
    assert_eq!(Vec::from_iter(asked.iter().filter(|path| path.contains("secrets"))), [LOGIN]);
}

#[tokio::test]
async fn only_a_container_that_would_be_restarted_can_wait_for_its_registry() {
    let mut shop = Shop::with_till().await;
    let pulling = |shop: &Shop| Vec::from_iter(shop.serve(|api| api.containers_that_always_pull()));
    assert_eq!(pulling(&shop), [("u1".into(), "main".into())]);
    let mut done = till(json!({}));
    done["status"]["phase"] = "Succeeded".into();
    shop.mirror.apply(&done);
    shop.save().await.unwrap();
    assert_eq!(pulling(&shop), []);
}

#[tokio::test]
async fn a_pod_waits_until_this_run_of_kubelet_has_had_its_devices() {
    let mut shop = Shop::new();
    let limits = json!({"cpu": "1", "shop.example/printer": "1"});
    shop.mirror.apply(&till(json!({"containers": [{"resources": {"limits": limits}}]})));
    shop.save().await.unwrap();
    let checkpoint = shop.root.path().join("checkpoint");
    let now = SystemTime::now();
    let ago = |seconds| now - Duration::from_secs(seconds);
    let register = |devices: Value, at| {
        let content = json!({"Data": {"RegisteredDevices": {"shop.example/printer": devices}}});
        std::fs::write(&checkpoint, content.to_string()).unwrap();
        std::fs::File::open(&checkpoint).unwrap().set_modified(at).unwrap();
    };
    shop.serve(|api| {
        let is_served = |run, started| {
            api.plugins.update(&checkpoint, run, started);
            !api.pods().is_empty()
        };
        register(json!(["usb0"]), ago(60));
        assert!(!is_served("first", ago(50)));
        register(json!([]), ago(45));
        assert!(!is_served("first", ago(50)));
        register(json!(["usb0"]), ago(40));
        assert!(is_served("first", ago(50)));
        register(json!([]), ago(30));
        assert!(is_served("first", ago(50)));
        assert!(!is_served("second", ago(20)));
    });
}
