// Scenarios for rocketmq-client-go, run side by side. Usage: scenarios NAMESERVER BROKER NAME...
package main

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/apache/rocketmq-client-go/v2"
	"github.com/apache/rocketmq-client-go/v2/admin"
	"github.com/apache/rocketmq-client-go/v2/consumer"
	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/apache/rocketmq-client-go/v2/producer"
	"github.com/apache/rocketmq-client-go/v2/rlog"
)

const patience = 2 * time.Minute

var ctx = context.Background()

var scenarios = map[string]func(*scenario){
	"everyWayToSend": func(s *scenario) {
		large := strings.Repeat("squeeze ", 10000)
		s.send(s.message("sync"))
		s.send(s.message(large))
		s.send(s.message("batch0"), s.message("batch1"))
		check(s.producer.SendOneWay(ctx, s.message("oneway")))
		outcome := make(chan error)
		check(s.producer.SendAsync(ctx, func(_ context.Context, _ *primitive.SendResult, err error) { outcome <- err },
			s.message("async")))
		check(<-outcome)
		s.consume(everything, nil)
		s.expect("sync", large, "batch0", "batch1", "oneway", "async")
	},
	"delayLevel": func(s *scenario) {
		due := time.Now().Add(time.Second)
		s.send(s.message("late").WithDelayTimeLevel(1))
		s.consume(everything, nil)
		s.expect("late")
		require(time.Now().After(due), "it came early")
	},
	"tagFilter": func(s *scenario) {
		for _, tag := range []string{"red", "green", "blue"} {
			s.send(s.message(tag).WithTag(tag))
		}
		s.consume(consumer.MessageSelector{Type: consumer.TAG, Expression: "red || blue"}, nil)
		s.expect("red", "blue")
	},
	"sqlFilter": func(s *scenario) {
		for _, size := range []string{"1", "5", "9"} {
			message := s.message(size)
			message.WithProperty("size", size)
			s.send(message)
		}
		s.consume(consumer.MessageSelector{Type: consumer.SQL92, Expression: "size > 3"}, nil)
		s.expect("5", "9")
	},
	"ordered": func(s *scenario) {
		steps := strings.Split("0123456789", "")
		for _, step := range steps {
			s.send(s.message(step))
		}
		s.consume(everything, nil, consumer.WithConsumerOrder(true))
		s.expect(steps...)
		require(slices.Equal(s.received(), steps), s.received())
	},
	"broadcast": func(s *scenario) {
		s.send(s.message("all"))
		s.consume(everything, nil, consumer.WithConsumerModel(consumer.BroadCasting))
		s.consume(everything, nil, consumer.WithConsumerModel(consumer.BroadCasting))
		s.expect("all", "all")
	},
	"retry": func(s *scenario) {
		s.send(s.message("again"))
		s.consume(everything, func(message *primitive.MessageExt) bool { return message.ReconsumeTimes == 1 })
		s.expect("again", "again")
	},
	"transactions": func(s *scenario) {
		transactional := must(rocketmq.NewTransactionProducer(verdicts{}, s.producerOptions("x")...))
		check(transactional.Start())
		for _, body := range []string{"roll back", "commit", "commit later"} {
			must(transactional.SendMessageInTransaction(ctx, s.message(body)))
		}
		s.consume(everything, nil)
		s.expect("commit", "commit later")
	},
	"requestAndReply": func(s *scenario) {
		s.consume(everything, func(request *primitive.MessageExt) bool {
			reply := must(consumer.CreateReplyMessage(request, nil))
			reply.Body = []byte("pong") // CreateReplyMessage loses the body that it is given.
			_, err := s.producer.SendSync(ctx, reply)
			return err == nil
		})
		// A reply finds its way only after the asker's first heartbeat.
		await("a reply", func() bool {
			reply, err := s.producer.Request(ctx, 5*time.Second, s.message("ping"))
			return err == nil && string(reply.Body) == "pong"
		})
	},
	"admin": func(s *scenario) {
		s.consume(everything, nil)
		await("the group", func() bool {
			_, listed := must(s.admin.GetAllSubscriptionGroup(ctx, os.Args[2], patience)).SubscriptionGroupTable[s.topic]
			return listed
		})
		require(slices.Contains(must(s.admin.FetchAllTopicList(ctx)).TopicList, s.topic), "the topic is not listed")
		check(s.admin.DeleteTopic(ctx, admin.WithTopicDelete(s.topic), admin.WithBrokerAddrDelete(os.Args[2])))
		require(!slices.Contains(must(s.admin.FetchAllTopicList(ctx)).TopicList, s.topic), "the topic is still listed")
	},
}

var everything = consumer.MessageSelector{Type: consumer.TAG, Expression: "*"}

type verdicts struct{}

func (verdicts) ExecuteLocalTransaction(message *primitive.Message) primitive.LocalTransactionState {
	return map[string]primitive.LocalTransactionState{
		"commit": primitive.CommitMessageState, "roll back": primitive.RollbackMessageState,
		"commit later": primitive.UnknowState,
	}[string(message.Body)]
}

func (verdicts) CheckLocalTransaction(message *primitive.MessageExt) primitive.LocalTransactionState {
	if string(message.Body) == "roll back" {
		return primitive.RollbackMessageState
	}
	return primitive.CommitMessageState
}

// A scenario has its own topic, and a group of the same name.
type scenario struct {
	sync.Mutex
	topic    string
	admin    admin.Admin
	producer rocketmq.Producer
	inbox    []string
}

func main() {
	rlog.SetLogLevel("fatal")
	tool := must(admin.NewAdmin(admin.WithResolver(nameServers())))
	var running sync.WaitGroup
	for _, name := range os.Args[3:] {
		running.Add(1)
		go func(name string) {
			defer running.Done()
			defer func() {
				if failure := recover(); failure != nil {
					fmt.Println("RESULT", name, failure)
				}
			}()
			s := &scenario{topic: unique(name), admin: tool}
			s.open()
			scenarios[name](s)
			fmt.Println("RESULT", name, "ok")
		}(name)
	}
	running.Wait()
}

// Every client is given this, or it would look for a name server on the internet.
func nameServers() primitive.NsResolver { return primitive.NewPassthroughResolver(os.Args[1:2]) }

func (s *scenario) open() {
	check(s.admin.CreateTopic(ctx, admin.WithTopicCreate(s.topic), admin.WithBrokerAddrCreate(os.Args[2]),
		admin.WithReadQueueNums(1), admin.WithWriteQueueNums(1)))
	await("a route", func() bool {
		queues, _ := s.admin.FetchPublishMessageQueues(ctx, s.topic)
		return len(queues) == 1
	})
	s.producer = must(rocketmq.NewProducer(s.producerOptions("p")...))
	check(s.producer.Start())
}

func (s *scenario) producerOptions(prefix string) []producer.Option {
	return []producer.Option{producer.WithNsResolver(nameServers()), producer.WithGroupName(prefix + s.topic),
		producer.WithInstanceName(unique(prefix + s.topic)), producer.WithSendMsgTimeout(patience)}
}

func (s *scenario) message(body string) *primitive.Message {
	return primitive.NewMessage(s.topic, []byte(body))
}

func (s *scenario) send(messages ...*primitive.Message) {
	sent := must(s.producer.SendSync(ctx, messages...))
	require(sent.Status == primitive.SendOK, sent)
}

// consume starts a member that notes each body, and fails the messages that `handle` does not accept.
func (s *scenario) consume(selector consumer.MessageSelector, handle func(*primitive.MessageExt) bool, more ...consumer.Option) {
	member := must(rocketmq.NewPushConsumer(append(more, consumer.WithNsResolver(nameServers()),
		consumer.WithGroupName(s.topic), consumer.WithInstance(unique(s.topic)),
		consumer.WithConsumeFromWhere(consumer.ConsumeFromFirstOffset))...))
	check(member.Subscribe(s.topic, selector, func(_ context.Context, batch ...*primitive.MessageExt) (consumer.ConsumeResult, error) {
		s.Lock()
		s.inbox = append(s.inbox, string(batch[0].Body))
		s.Unlock()
		if handle != nil && !handle(batch[0]) {
			return consumer.ConsumeRetryLater, nil
		}
		return consumer.ConsumeSuccess, nil
	}))
	check(member.Start())
}

func (s *scenario) received() []string {
	s.Lock()
	defer s.Unlock()
	return slices.Clone(s.inbox)
}

func (s *scenario) expect(bodies ...string) {
	await(fmt.Sprint(len(bodies), " messages"), func() bool { return len(s.received()) >= len(bodies) })
	got, wanted := s.received(), slices.Clone(bodies)
	slices.Sort(got)
	slices.Sort(wanted)
	require(slices.Equal(got, wanted), fmt.Sprintf("got %.20q", got))
}

func await(what string, condition func() bool) {
	for end := time.Now().Add(patience); !condition(); time.Sleep(100 * time.Millisecond) {
		require(time.Now().Before(end), "waited in vain for "+what)
	}
}

func unique(prefix string) string { return fmt.Sprint(prefix, time.Now().UnixNano()) }

func require(holds bool, complaint any) {
	if !holds {
		panic(complaint)
	}
}

func check(err error) { require(err == nil, err) }

func must[T any](value T, err error) T {
	check(err)
	return value
}
