#include "daemon/core/work_item.h"

#include "daemon/core/service.h"
#include "daemon/core/worker.h"

static void work_item_return(struct message *message)
{
    struct work_item *item = CONTAINER_OF(message, struct work_item, message);
    item->done(item);
    service_release();
}

static void work_item_run(struct message *message)
{
    struct work_item *item = CONTAINER_OF(message, struct work_item, message);
    item->run(item);
    mailbox_post_to(&service.mailbox, account_share(item->account, THREAD_CONTROL), message,
                    work_item_return);
}

void work_item_start(struct work_item *item, void (*run)(struct work_item *),
                     void (*done)(struct work_item *))
{
    item->run = run;
    item->done = done;
    service_hold();
    worker_post_for(item->account, &item->message, work_item_run);
}
