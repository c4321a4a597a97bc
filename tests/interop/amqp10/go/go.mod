module driver

go 1.21

require github.com/Azure/go-amqp v1.7.0
