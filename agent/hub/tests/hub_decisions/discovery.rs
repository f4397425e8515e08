//! What the nodes are told of the hubs, as those come and go.

use mesh::frame::Message;
use mesh::map::ListedHub;
use model::config::HubConfig;

use crate::support::*;

fn advertising(address: &str) -> HubConfig {
    HubConfig { advertise: Some(address.into()), ..config() }
}

fn listed(name: &str, address: Option<&str>) -> ListedHub {
    ListedHub { name: name.into(), address: address.map(Into::into) }
}

async fn lists_sent(connection: &mut Connection) -> Vec<Vec<ListedHub>> {
    let list = |message| if let Message::Hubs { hubs } = message { Some(hubs) } else { None };
    connection.listen_for(5).await.into_iter().filter_map(list).collect()
}

#[test]
fn a_node_hears_of_each_hub_that_is_added_moved_or_retired() {
    simulate(async {
        let (api, hub) = overlay().await;
        let machine = Machine::new("node");
        let enrolled = machine.enrol(&api).await;
        let mut connection = machine.attach(&hub, &enrolled).await;
        let first = listed("hub.a", None);

        let other = Replica::start(&api, "hub.b", &advertising("b.test:443")).await;
        let both = vec![first.clone(), listed("hub.b", Some("b.test:443"))];
        assert_eq!(lists_sent(&mut connection).await, std::slice::from_ref(&both));
        let (_, Message::Welcome(welcome)) = machine.connect(&hub, &enrolled).await else {
            panic!()
        };
        assert_eq!(welcome.hubs, both);

        other.reload(advertising("new.test:443")).await.unwrap();
        let moved = listed("hub.b", Some("new.test:443"));
        assert_eq!(lists_sent(&mut connection).await, [[first.clone(), moved]]);

        other.stop().await;
        api.admin().revoke("hub.b").await.unwrap();
        assert_eq!(lists_sent(&mut connection).await, [[first]]);
    });
}

#[test]
fn a_loss_of_the_records_takes_no_hub_off_the_list() {
    // Which replica restores first, and how far it has got when the other looks, is left to chance.
    (0..25).for_each(|_| lose_the_records_of_two_hubs());
}

fn lose_the_records_of_two_hubs() {
    simulate(async {
        let (api, hub) = overlay().await;
        let _other = Replica::start(&api, "hub.b", &advertising("b.test:443")).await;
        let mut connection = Machine::new("node").join(&api, &hub).await;
        connection.listen_for(5).await;
        api.delete_custom_resources();
        assert_eq!(lists_sent(&mut connection).await, Vec::<Vec<_>>::new());
        assert_eq!(lists_sent(&mut connection).await, Vec::<Vec<_>>::new());
        assert!(api.peers().contains_key("hub.b"));
    });
}

#[test]
fn two_first_hubs_that_start_at_once_share_a_ca_and_no_address() {
    for seed in 0..8 {
        simulate(async {
            let (api, config) = (FakeApi::seeded(seed), config());
            let (first, second) = tokio::join!(
                Replica::start(&api, "hub.a", &config),
                Replica::start(&api, "hub.b", &config)
            );
            assert_ne!(first.own.address, second.own.address);
            let machine = Machine::new("node");
            let enrolled = machine.enrol(&api).await;
            for hub in [&first, &second] {
                machine.attach(hub, &enrolled).await;
            }
        });
    }
}

#[test]
fn a_hub_on_a_fresh_disk_takes_its_old_place_with_a_new_key() {
    simulate(async {
        let (api, _other) = overlay().await;
        let hub = Replica::start(&api, "hub.b", &advertising("b.test:443")).await;
        let machine = Machine::new("node");
        let enrolled = machine.enrol(&api).await;
        let (before, node) = (hub.own.clone(), api.peers()["node"].clone());

        let mut stopped = hub.stop().await;
        stopped.wipe_disk();
        let hub = stopped.start(&api).await;
        machine.attach(&hub, &enrolled).await;
        advance(120).await;
        assert_eq!(hub.own.address, before.address);
        assert_ne!(hub.own.key, before.key);
        assert_eq!(api.peers()["hub.b"].member("hub.b"), Some(hub.own.clone()));
        assert_eq!(api.peers()["node"], node);
    });
}
